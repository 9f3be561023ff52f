"""Turns pyopencl's exceptions into `DeviceError`."""

from typing import NamedTuple

import pyopencl as cl

from leafsolve.base.errors import DeviceError


class ErrorTranslator(NamedTuple):
    """A reusable context around every use of a queue, since OpenCL reports a kernel's fault at any later call."""

    device: cl.Device

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise DeviceError(f"{self.device.name.strip()} failed: {error}") from error
