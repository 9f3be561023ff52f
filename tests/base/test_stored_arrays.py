"""Quantization, block-wise copies and streamed files, against NumPy and the safetensors library."""

import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import is_finite, iterate_row_blocks, quantize_rows, round_to_float16
from leafsolve.base.tensor_files import map_tensors, write_tensors
from tests.base.test_mapped_tensors import get_resident_file_bytes

PATH = "tensors.safetensors"


@pytest.mark.parametrize("shape", [(7,), (50, 33), (9, 4, 3, 3)])
def test_quantization_errs_by_half_a_step_and_is_idempotent(shape):
    generator = np.random.default_rng(0)
    array = (generator.standard_normal(shape).T * 10.0 ** generator.integers(-20, 20, shape[0])).T.astype(np.float32)
    array[1] = 0
    values = np.asarray(quantize_rows(array))
    steps = np.abs(array).reshape(len(array), -1).max(1) / 127
    assert (0.505 * steps >= np.abs(values - array).T).all()
    np.testing.assert_array_equal(np.asarray(quantize_rows(values)), values)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_is_finite_agrees_with_numpy(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    mask = np.isfinite(values.astype(np.float32))
    assert is_finite(values[mask])
    assert not any(is_finite(value[None]) for value in values[~mask])


def test_float16_overflow_is_an_error():
    with pytest.raises(InputError, match=r"fc.weight exceeds 65504.*bfloat16"):
        np.asarray(round_to_float16(np.full((2, 2), 1e5, ml_dtypes.bfloat16), "fc.weight"))


def test_file_holds_any_layout_and_int8_with_its_scales():
    array = np.random.default_rng(0).standard_normal((1500, 901), np.float32)
    tensors = {"odd": np.arange(3, dtype=np.uint8), "transposed": array.astype(np.float16).T, "empty": array[:0]}
    write_tensors(PATH, tensors | {"weight": quantize_rows(array)}, {})
    stored = load_file(PATH)
    for name, expected in tensors.items():
        np.testing.assert_array_equal(stored[name], expected, strict=True)
    assert stored["weight"].dtype == np.int8
    mapped = map_tensors(PATH)[0]
    assert set(mapped) == {*tensors, "weight"}
    np.testing.assert_array_equal(np.asarray(mapped["weight"]), stored["weight"] * stored["weight.scales"][:, None])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_tensor_is_never_resident_as_a_whole():
    array = np.broadcast_to(np.float32(1), (2**12, 2**12))
    tracemalloc.start()
    write_tensors(PATH, {"weight": array}, {})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < array.nbytes / 4
    baseline = get_resident_file_bytes()
    for _, block in iterate_row_blocks(map_tensors(PATH)[0]["weight"]):
        assert block.all()
        assert get_resident_file_bytes() - baseline < array.nbytes / 4
