"""Exports a PyTorch module as an ONNX graph whose initializers are the module's own tensors, under their own names."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxscript  # noqa: F401 (the exporter imports it late, and a missing extra should be reported as one)
import torch

from leafsolve.base.errors import InputError
from leafsolve.interop.pytorch.stopped_gradients import TRANSLATIONS, ExplicitDetachMode
from leafsolve.interop.pytorch.weights import get_named_tensors
from leafsolve.ops import Shape

WRAPPER_PREFIX = "module."  # of the tensor names in a `_FlatModule`


class _FlatModule(torch.nn.Module):
    """Wraps `module` in the signature that ONNX has: it takes tensors and returns tensors, without nesting."""

    def __init__(self, module: torch.nn.Module, call_module: Callable[..., dict[str, torch.Tensor]]) -> None:
        super().__init__()
        self.module = module
        self.call_module = call_module

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad(), ExplicitDetachMode():
            return tuple(self.call_module(*tensors).values())


class ExportedModule(NamedTuple):
    proto: onnx.ModelProto
    sample_shapes: dict[str, Shape]  # of the example, by input name
    trained_names: set[str]  # of the initializers


def export_module(module: torch.nn.Module, example_input: Any, dynamic_axes: Collection[int]) -> ExportedModule:
    """Return the graph of `module` in evaluation mode."""
    arguments = _name_arguments(module, example_input)
    inputs = _flatten_tensors(arguments)
    _validate_inputs(inputs, dynamic_axes)

    def call_module(*tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        values = _replace_tensors(arguments, iter(tensors))
        result = module(**values) if isinstance(example_input, Mapping) else module(*values.values())
        return _flatten_tensors(result if isinstance(result, Mapping) else {"output": result})

    axes = dict.fromkeys([0, *dynamic_axes], torch.export.Dim.AUTO)  # a size that the module requires stays fixed
    dynamic_shapes = tuple({axis: dim for axis, dim in axes.items() if axis < x.ndim} for x in inputs.values())
    with _evaluation_mode(module), _wrap_export_errors(module), warnings.catch_warnings(action="ignore"):
        with torch.enable_grad():
            outputs = call_module(*(x.clone() for x in inputs.values()))
        program = torch.onnx.export(
            _FlatModule(module, call_module).eval(),
            tuple(x.clone() for x in inputs.values()),  # the exporter merges inputs that are one tensor
            input_names=list(inputs),
            output_names=[f"{name}_" if name in inputs else name for name in outputs],
            dynamic_shapes=(dynamic_shapes,),
            dynamo=True,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # the optimizer folds batch norms, and transposes and merges weights
            verbose=False,
        )
    assert program is not None
    _restore_tensor_names(program.model.graph, module)
    sample_shapes = {name: tuple(x.shape[1:]) for name, x in inputs.items()}
    return ExportedModule(program.model_proto, sample_shapes, _find_trained_names(module, outputs.values()))


def _find_trained_names(module: torch.nn.Module, outputs: Iterable[torch.Tensor]) -> set[str]:
    """Return the parameters that get a gradient from `outputs`. ONNX has no `requires_grad`."""
    visited: set[Any] = set()
    pending: list[Any] = [y.grad_fn for y in outputs]
    while pending:
        if (node := pending.pop()) and node not in visited:
            visited.add(node)
            pending += [source for source, _ in node.next_functions]
    keys = {_get_memory_key(node.variable) for node in visited if hasattr(node, "variable")}
    return {name for name, parameter in module.named_parameters() if _get_memory_key(parameter) in keys}


def _name_arguments(module: torch.nn.Module, example_input: Any) -> dict[str, Any]:
    """Return the example's arguments by name, with NumPy arrays converted to tensors."""
    if isinstance(example_input, Mapping):
        arguments = dict(example_input)
    else:
        values = example_input if isinstance(example_input, tuple) else (example_input,)
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names += [f"input_{index}" for index in range(len(names), len(values))]
        arguments = dict(zip(names, values, strict=False))
    return {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def _flatten_tensors(values: Mapping[Any, Any], prefix: str = "") -> dict[str, torch.Tensor]:
    """Return the tensors in the nested mappings, tuples and lists of `values`, named by their paths."""
    tensors = {}
    for key, value in values.items():
        if isinstance(value, torch.Tensor):
            tensors[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping | tuple | list):
            children = value if isinstance(value, Mapping) else dict(enumerate(value))
            tensors |= _flatten_tensors(children, f"{prefix}{key}_")
    return tensors


def _replace_tensors(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """Return a copy of the nested `value` that has `tensors`, in the order of `_flatten_tensors`."""
    if isinstance(value, Mapping):
        return {key: _replace_tensors(item, tensors) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_replace_tensors(item, tensors) for item in value])
    return next(tensors) if isinstance(value, torch.Tensor) else value


def _validate_inputs(inputs: Mapping[str, torch.Tensor], dynamic_axes: Collection[int]) -> None:
    shapes = {name: tuple(x.shape) for name, x in inputs.items()}
    if not shapes:
        raise InputError("example_input has no tensor: pass a tensor, or a tuple or dict of the module's arguments")
    if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
        raise InputError(f"axis 0 of each tensor in example_input should be the batch, but their shapes are {shapes}")
    rank = max(map(len, shapes.values()))
    if not set(dynamic_axes) <= set(range(rank)):
        raise InputError(f"dynamic_axes should be from 1 to {rank - 1}, not {list(dynamic_axes)}")


@contextmanager
def _evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, and then restore the mode of each submodule."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        module.eval()
        yield
    finally:
        module.train(modes[module])  # an override of `train` may do more than set the flag
        for submodule, is_training in modes.items():
            submodule.training = is_training


@contextmanager
def _wrap_export_errors(module: torch.nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the module's own code can raise any type
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0]
        raise InputError(
            f"{type(module).__name__}: PyTorch cannot export it for example_input ({type(cause).__name__}: {summary})"
        ) from error


def _restore_tensor_names(graph: Any, module: torch.nn.Module) -> None:
    """Name the initializers of the exporter's `graph` as `module` does, and merge those that share their memory."""
    tensors = get_named_tensors(module)
    first_names: dict[object, str] = {}
    for name, named_tensor in tensors.items():
        first_names.setdefault(_get_memory_key(named_tensor), name)
    values: dict[str, Any] = {}
    for value in list(graph.initializers.values()):
        tensor = tensors.get(value.name.removeprefix(WRAPPER_PREFIX))
        if tensor is None:
            continue
        name = first_names[_get_memory_key(tensor)]
        if values.setdefault(name, value) is not value:
            value.replace_all_uses_with(values[name], replace_graph_outputs=True)
            del graph.initializers[value.name]
    taken_names = {value.name for node in graph for value in node.outputs} & values.keys()
    for node in graph:
        for value in node.outputs:
            if value.name in taken_names:
                value.name += "/value"
    for name in sorted(values, key=len):  # `module.x` is freed before the tensor that needs that name takes it
        values[name].name = name


def _get_memory_key(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
