"""Exports what stops a gradient in PyTorch as the operator `StopGradient`, for which ONNX has no equivalent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from onnxscript import opset18
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from leafsolve.layers.graph.definition import STOP_GRADIENT, STOP_GRADIENT_DOMAIN


class ExplicitDetachMode(TorchFunctionMode):
    """Calls `detach` for `Tensor.data` and on each result under `no_grad`, since the exporter keeps only that call."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        should_detach = _is_no_grad_enabled() and any(x.requires_grad for x in inputs)
        result = func(*args, **kwargs or {})

        def detach_result(y: torch.Tensor) -> torch.Tensor:
            return y if any(y is x for x in inputs) else y.detach()

        return pytree.tree_map_only(torch.Tensor, detach_result, result) if should_detach else result


def _is_no_grad_enabled() -> bool:
    """Return whether the module disabled gradients. In an `autograd.Function`, forward mode is disabled too."""
    return torch.is_inference_mode_enabled() or (not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled())


def _translate_detach(x: Any) -> Any:
    y: Any = opset18.Identity(x)
    y.producer().op_type, y.producer().domain = STOP_GRADIENT, STOP_GRADIENT_DOMAIN
    return y


def _translate_embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    """`sparse` selects only the storage format of the gradient."""
    if scale_grad_by_freq:
        raise ValueError("an Embedding with scale_grad_by_freq=True is not supported: set it to False")
    rows = opset18.Gather(weight, indices)
    if padding_idx < 0:
        return rows
    padding_index: Any = opset18.Constant(value_int=padding_idx)
    last_axis: Any = [-1]
    is_padding = opset18.Equal(indices, opset18.CastLike(padding_index, indices))
    return opset18.Where(opset18.Unsqueeze(is_padding, last_axis), _translate_detach(rows), rows)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.detach.default: _translate_detach,
    torch.ops.aten.embedding.default: _translate_embedding,
}
