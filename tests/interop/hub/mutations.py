"""Changes each key of a model's JSON file, and requires the result of the model's library or a rejection."""

import json
from pathlib import Path

import numpy as np

import leafsolve
from leafsolve import InputError
from leafsolve.interop.hub.importer import convert_repository
from leafsolve.interop.hub.repository import Repository
from leafsolve.ops import ReferenceBackend

UNKNOWN_KEY = "key_of_a_later_release"
ABSENT = object()


def convert_directory(directory, ignore=()):
    """Return the model in `directory` on the float64 reference backend, which needs no compilation."""
    model_file = convert_repository(Repository(str(directory), ignore=ignore)).model
    graph = model_file.graph
    net = leafsolve.Net(graph.layers, graph.input_shapes, backend=ReferenceBackend(), weights=model_file.weights)
    return leafsolve.Model(net, model_file.preprocessing, model_file.task)


def generate_other_values(value):
    """Yield values that differ from `value`. Those of a list or an object differ in one item."""
    match value:
        case bool():
            yield not value
        case int():
            yield from {value * 2 or 1, value // 2} - {value}
        case float():
            yield 0.25 if value == 0.5 else 0.5
        case str():
            yield "other"
        case None:
            yield True
        case [first, *rest]:
            yield from ([other, *rest] for other in generate_other_values(first))
        case dict():
            for key, item in value.items():
                yield from (value | {key: other} for other in generate_other_values(item))


def assert_each_key_is_applied_or_rejected(
    directory, file_name, compute_expected, compute_actual, extra_values=None, tolerance=1e-4
):
    """Change and remove each key of a file in turn. Return the changes that were applied, as (key, value) pairs.

    Args:
        directory: A model that imports as it is.
        file_name: The JSON file in `directory`.
        compute_expected: Returns the library's result for a directory. If it raises, the change has no reference.
        compute_actual: Returns the result of an imported model.
        extra_values: Further values to try, as a list for each key. The file need not have the key.
        tolerance: The largest difference, as a fraction of the largest expected value.
    """

    def assert_matches(model, expected, change):
        expected = np.asarray(expected)
        tolerances = {"rtol": 0, "atol": tolerance * np.abs(expected).max()}
        np.testing.assert_allclose(compute_actual(model), expected, **tolerances, err_msg=f"{file_name}: {change}")

    path = Path(directory, file_name)
    original = json.loads(path.read_text())
    assert_matches(convert_directory(directory), compute_expected(directory), "unchanged")
    changes = [(key, other) for key, value in original.items() for other in (*generate_other_values(value), ABSENT)]
    changes += [(key, value) for key, values in (extra_values or {}).items() for value in values]
    applied_changes = []
    for key, value in [*changes, (UNKNOWN_KEY, 1)]:
        content = {name: item for name, item in (original | {key: value}).items() if item is not ABSENT}
        path.write_text(json.dumps(content))
        try:
            model = convert_directory(directory)
        except InputError as error:
            assert key != UNKNOWN_KEY or UNKNOWN_KEY in str(error)
            continue
        assert key != UNKNOWN_KEY, f"{file_name}: an unknown key was accepted"
        try:
            expected = compute_expected(directory)
        except Exception:  # the library cannot load or run this model
            continue
        assert_matches(model, expected, f"{key} = {'absent' if value is ABSENT else value}")
        applied_changes.append((key, value))
    path.write_text(json.dumps(original))
    return applied_changes
