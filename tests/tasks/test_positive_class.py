"""Which of two classes is positive."""

import numpy as np
import pytest

from leafsolve.tasks.positive_class import infer_positive_index


@pytest.mark.parametrize(
    ("names", "counts", "expected"),
    [
        (["No", "Yes"], [93, 7], "Yes"),
        (["No", "Yes"], [7, 93], "Yes"),
        (["TRUE", "FALSE"], [60, 40], "TRUE"),
        (["0", "1"], [30, 70], "1"),
        (["-1", "1"], [30, 70], "1"),
        (["1", "2"], [70, 30], "2"),
        (["bad", "good"], [5, 95], "bad"),
        (["cat", "dog"], [49, 51], "dog"),
    ],
)
def test_positive_class_follows_from_the_names_and_then_the_counts(names, counts, expected):
    assert names[infer_positive_index(names, np.repeat([0, 1], counts))] == expected
