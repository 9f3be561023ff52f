"""Imports ONNX graphs."""

from leafsolve.base.errors import require_extra

with require_extra("onnx"):
    import onnx  # noqa: F401
