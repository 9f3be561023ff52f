"""Which of two classes is the positive one."""

import re
from collections.abc import Sequence

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.data.tables.categories import find_category_indices

NEGATIVE_NAME_PATTERN = re.compile(r"(?i)0|0[.,]0+|-1|no|n|false|f|neg|negative")
POSITIVE_NAME_PATTERN = re.compile(r"(?i)\+?1|1[.,]0+|yes|y|true|t|pos|positive")
MAX_MINORITY_FRACTION = 0.45  # nearer to a half, the rarer class would depend on the split


def find_conventional_positive(class_names: Sequence[str]) -> int | None:
    """Return the index of the class that is positive by name, such as yes beside no or 1 beside 0, if there is one."""
    for index in (0, 1):
        if POSITIVE_NAME_PATTERN.fullmatch(class_names[index]) and NEGATIVE_NAME_PATTERN.fullmatch(
            class_names[1 - index]
        ):
            return index
    return None


def infer_positive_index(class_names: Sequence[str], labels: Array, weights: Array | int = 1) -> int:
    """Return the class that is positive by name, or else the clearly rarer one in `labels`, or else the second."""
    if (index := find_conventional_positive(class_names)) is not None:
        return index
    first_count, second_count = (weights * (labels == 0)).sum(), (weights * (labels == 1)).sum()
    return 0 if first_count < MAX_MINORITY_FRACTION * (first_count + second_count) else 1


def find_class_index(class_names: Sequence[str], name: str, option: str) -> int:
    """Return the index of `name`, which the key `option` gives, in any spelling that a table's cell may have."""
    (index,) = find_category_indices(class_names, [name], exact=False)
    if index < 0:
        raise OptionError(f"{option}: there is no '{name}' to predict {format_suggestion(name, class_names)}", option)
    return index
