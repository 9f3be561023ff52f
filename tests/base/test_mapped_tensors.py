"""Mapped tensors agree with the safetensors library, stay small in memory, and survive changes to their file."""

import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.base.tensor_files import map_tensors, read_tensors, write_tensors
from leafsolve.layers import Linear

PATH = Path("tensors.safetensors")


def get_resident_file_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssFile:")[2].split()[0])


def test_tensors_keep_their_dtypes_and_shapes():
    generator = np.random.default_rng(0)
    dtypes = [bool, np.uint8, np.int16, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
    expected = {
        f"{np.dtype(dtype)} {shape}": np.asarray(generator.uniform(0, 100, shape)).astype(dtype)
        for dtype in dtypes
        for shape in [(), (0, 3), (3,), (5, 7, 31)]
    }
    save_file(expected, PATH)
    tensors, _ = map_tensors(PATH)
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)
    assert read_tensors(PATH)[0]["bfloat16 (3,)"].dtype == np.float32


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_is_resident_only_while_its_array_is_alive():
    size = 2**23
    write_tensors(PATH, {name: np.ones(size, np.uint8) for name in "abcd"}, {})
    baseline = get_resident_file_bytes()
    tensors, _ = map_tensors(PATH)  # the checksum reads every page
    array = tensors["b"][::2]
    assert array.all()
    assert size / 2 < get_resident_file_bytes() - baseline < 2 * size
    del array
    assert get_resident_file_bytes() - baseline < size


def test_replacing_or_deleting_the_file_has_no_effect():
    write_tensors(PATH, {"x": np.arange(5000)}, {})
    tensors, _ = map_tensors(PATH)
    write_tensors(PATH, {"x": np.zeros(1)}, {})
    PATH.unlink()
    np.testing.assert_array_equal(tensors["x"], np.arange(5000))


def test_a_write_in_place_is_an_error():
    write_tensors(PATH, {"x": np.arange(5000)}, {})
    tensors, _ = map_tensors(PATH)
    os.truncate(PATH, 100)
    with pytest.raises(InputError, match="was overwritten"):
        tensors["x"]


def test_a_loaded_model_is_independent_of_its_file():
    """The matrix is large enough for a mapped write, which transposes it in blocks."""
    weights = {"fc.weight": np.random.default_rng(0).standard_normal((601, 503), np.float32)}
    net = leafsolve.Net([Linear(name="fc", num_output=601, bias=False)], {"data": (1, 503)}, weights=weights)
    leafsolve.Model(net).save(PATH)
    model = leafsolve.load(PATH)
    os.truncate(PATH, 0)
    np.testing.assert_array_equal(model.weights()["fc.weight"], weights["fc.weight"])
