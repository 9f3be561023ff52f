"""Imports a PyTorch module by way of PyTorch's ONNX exporter."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leafsolve.base.errors import InputError, require_extra
from leafsolve.base.files import PathLike
from leafsolve.interop.imported import Overrides, require_new_files, write_imported_model

if TYPE_CHECKING:
    from torch.nn import Module


def import_torch(
    module: Module, example_input: Any, out: PathLike, dynamic_axes: Collection[int] = (), overrides: Overrides = ()
) -> Path:
    """Import `module` as it computes in evaluation mode, and return the path of the model file.

    Args:
        module: The module, which is left unchanged. The parameters that would get a gradient are the trained weights.
        example_input: A batch: one tensor, a tuple of positional arguments, or a dict of keyword arguments.
        out: The output directory.
        dynamic_axes: The axes besides the batch that may have other sizes than in `example_input`.
        overrides: `data` keys that describe the image preprocessing.
    """
    with require_extra("torch"):
        import torch

        from leafsolve.interop.onnx.reading.importer import convert_model
        from leafsolve.interop.pytorch.tracing import export_module

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module should be a torch.nn.Module, got {type(module).__name__}")
    require_new_files(Path(out))
    with torch.inference_mode(False):
        proto, sample_shapes, trained_names = export_module(module, example_input, dynamic_axes)
    imported = convert_model(proto, type(module).__name__, sample_shapes, overrides, trained_names)
    return write_imported_model(imported, Path(out))
