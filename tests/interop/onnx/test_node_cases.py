"""ONNX's backend node tests, from the installed package: each case is computed correctly, or rejected cleanly."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from leafsolve import InputError, import_onnx, load
from leafsolve.layers.graph.interpreter import MAX_EXACT_INTEGER
from tests.layers.graph.helpers import evaluate_model

MIN_CORRECT_COUNT = 1400
HALF_PRECISION_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}  # these are computed in float32, without rounding


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):  # the generators of the cases overflow on purpose
        return load_model_tests(kind="node")


def convert_tensor(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def get_arrays(case):
    """Return the inputs of `case` by name, and its expected outputs."""
    ((inputs, outputs),) = case.data_sets
    names = [source.name for source in case.model.graph.input]
    return dict(zip(names, map(convert_tensor, inputs), strict=True)), list(map(convert_tensor, outputs))


def embed_inputs(model, arrays):
    """Return a copy of `model` in which the tensors among `arrays` are initializers instead of inputs."""
    tensors = {name: np.asarray(x) for name, x in arrays.items() if isinstance(x, np.ndarray | np.generic)}
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    copy.graph.input.extend(source for source in model.graph.input if source.name not in tensors)
    copy.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())
    return copy


def assert_outputs_match(case, actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, map(np.asarray, expected_outputs), strict=True):
        assert actual.shape == expected.shape
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            tolerance = HALF_PRECISION_TOLERANCES.get(expected.dtype.name, 1e-6)
            np.testing.assert_allclose(actual, expected.astype(float), max(case.rtol, tolerance), tolerance)


def is_inexact_integer(x):
    """Return whether `x` has integers that a model rejects in its data, which `evaluate_model` does not validate."""
    return isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (abs(x.astype(float)) > MAX_EXACT_INTEGER).any()


def run_case(case):
    """Return whether `case` runs, with all inputs as data or else with only the first, and assert its results."""
    feeds, expected = get_arrays(case)
    for data_count in dict.fromkeys([len(feeds), 1]):
        constants = {name: x for index, (name, x) in enumerate(feeds.items()) if index >= data_count}
        if any(is_inexact_integer(x) for name, x in feeds.items() if name not in constants):
            continue
        try:
            actual = evaluate_model(embed_inputs(case.model, constants) if constants else case.model, feeds)
        except InputError:
            continue
        assert_outputs_match(case, actual, expected)
        return True
    return False


def test_no_case_is_wrong_and_most_are_correct(cases):
    correct_count = 0
    failures = {}
    for case in cases:
        try:
            correct_count += run_case(case)
        except Exception as error:  # report all cases at once
            failures[case.name] = repr(error)
    print(f"{correct_count} of {len(cases)} cases are correct")
    assert not failures
    assert correct_count >= MIN_CORRECT_COUNT


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test_if", "the operator If"),
        ("test_quantizelinear", "the operator QuantizeLinear"),
        ("test_cast_FLOAT_to_FLOAT8E5M2", "the element type float8e5m2"),
        ("test_nonzero_example", "NonZero .* input X must be constant"),
        ("test_reshape_one_dim", "Reshape .* input shape must be constant"),
        ("test_bitshift_left_int32_overflow", "left shift of run-time int32"),
        ("test_identity_sequence", "a sequence as an input or output"),
    ],
)
def test_rejection_names_the_cause(cases, name, cause):
    case = next(case for case in cases if case.name == name)
    with pytest.raises(InputError, match=cause):
        evaluate_model(case.model, get_arrays(case)[0])


@pytest.mark.parametrize(
    "name", ["test_cumsum_2d_axis_0", "test_scatternd_add", "test_sce_mean_weight_ii", "test_top_k", "test_mul_int8"]
)
def test_imported_case_is_correct_on_kernels(cases, name, tmp_path):
    case = next(case for case in cases if case.name == name)
    feeds, expected = get_arrays(case)
    (_, data), *constants = feeds.items()
    onnx.save(embed_inputs(case.model, dict(constants)), tmp_path / "model.onnx")
    model = load(import_onnx(tmp_path / "model.onnx", tmp_path / "imported"))
    assert_outputs_match(case, model.outputs(data).values(), expected)
