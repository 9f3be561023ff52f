"""`Stepper`, on NumPy and pyopencl arrays."""

import numpy as np
import pyopencl.array
import pytest

from leafsolve import InputError, Stepper
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.solvers import Adam, AdamW


def make_arrays(seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in ((3, 50), (7,), (2,))]


def make_device_arrays(seed):
    """Return `make_arrays(seed)` on the device, as views with a nonzero offset."""
    return [pyopencl.array.to_device(open_backend().queue, np.stack([array] * 2))[1] for array in make_arrays(seed)]


def test_update_returns_step_without_changing_weights():
    stepped_weights = make_arrays(0)
    Stepper(AdamW(base_lr=0.1), stepped_weights, lr_mult=[1, 2, 0]).step(make_arrays(1))
    weights = make_arrays(0)
    updates = Stepper(AdamW(base_lr=0.1), weights, lr_mult=[1, 2, 0]).update(make_arrays(1))
    for initial, weight, update, stepped in zip(make_arrays(0), weights, updates, stepped_weights, strict=True):
        np.testing.assert_array_equal(weight, initial)
        np.testing.assert_allclose(weight - update, stepped, atol=1e-6)
    assert [np.abs(update).mean().round(1) for update in updates] == pytest.approx([0.1, 0.2, 0])


def test_fully_frozen_weights_do_not_change():
    stepper = Stepper(AdamW(), make_arrays(0), lr_mult=0)
    stepper.step(make_arrays(1))
    for weight, initial in zip(stepper.weights, make_arrays(0), strict=True):
        np.testing.assert_array_equal(weight, initial)
    assert not any(update.any() for update in stepper.update(make_arrays(1)))


def test_device_arrays_are_not_copied_to_host(monkeypatch):
    reference = Stepper(Adam(), make_arrays(0))
    for seed in (1, 2):
        reference.step(make_arrays(seed))
    weights = make_device_arrays(0)
    stepper = Stepper(Adam(), weights)
    stepper.step(make_device_arrays(1))
    read_async = OpenCLBackend.read_async

    def read_scalars_only(backend, tensor):
        assert tensor.size == 1
        return read_async(backend, tensor)

    monkeypatch.setattr(OpenCLBackend, "write", None)
    monkeypatch.setattr(OpenCLBackend, "read_async", read_scalars_only)
    stepper.step(make_device_arrays(2))
    for actual, expected in zip(weights, reference.weights, strict=True):
        np.testing.assert_array_equal(actual.get(), expected)
    assert stepper.update(make_device_arrays(3))[0].get().shape == (3, 50)


def test_state_round_trips():
    original = Stepper(Adam(), make_arrays(0))
    original.update(make_arrays(1))
    original.save("state.safetensors")
    restored = Stepper(Adam(), make_arrays(0))
    restored.load("state.safetensors")
    np.testing.assert_allclose(restored.solver.state()["0.m"], 0.1 * make_arrays(1)[0], rtol=1e-6)
    np.testing.assert_array_equal(original.update(make_arrays(2))[0], restored.update(make_arrays(2))[0])
    with pytest.raises(InputError, match="another solver or net"):
        Stepper(Adam(), make_arrays(0)[:1]).load("state.safetensors")


def test_gradient_shapes_must_match_weights():
    with pytest.raises(InputError, match="should have the shapes"):
        Stepper(Adam(), make_arrays(0)).step(make_arrays(1)[::-1])
