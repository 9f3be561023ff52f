"""Runs kernels that were generated for any target on the available device."""

from leafsolve.net.probe import run_layers
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend


def create_backend(target, optimized=True):
    return OpenCLBackend(open_backend().queue, target, optimized, verify_kernels=False)


def run_with_reference(backend, layers, arrays, precision="float32"):
    """Return the outputs and gradients of `layers` on `backend`, and those on the reference backend."""
    return [run_layers(runner, layers, arrays, precision=precision)[0] for runner in (backend, ReferenceBackend())]
