"""Gives each weight that a layer declares a new parameter, a shared one, or a tensor from its parent."""

from collections.abc import Mapping
from dataclasses import dataclass

from leafsolve.base.errors import OptionError
from leafsolve.net.node import Node
from leafsolve.net.overrides import (
    resolve_matrix_dtype,
    resolve_multipliers,
    resolve_param_options,
)
from leafsolve.ops import Tensor
from leafsolve.params import Param, Parameter


@dataclass(frozen=True)
class ParameterBinder:
    """Looks up weights in `parameters`, to which only the first build of a net may add."""

    parameters: dict[str, Parameter]
    is_first_build: bool
    is_truncated: bool  # whether the sequences are shorter than those that `parameters` were created for

    def bind_weights(self, node: Node, provided: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a tensor for each weight that the layer declares: one of `provided`, or else a parameter."""
        declared = node.layer.weights(*(tensor.shape for tensor in node.input_tensors))
        validate_provided(node, provided, declared)
        for key, param in declared.items():
            if key not in provided:
                node.parameters[key] = self._resolve_parameter(node, key, param)
        return {key: provided.get(key) or node.parameters[key].data for key in declared}

    def _resolve_parameter(self, node: Node, key: str, param: Param) -> Parameter:
        parameters = self.parameters
        options, name = resolve_param_options(node, key)
        if name == f"{node.name}.{key}" and name not in parameters:
            if not self.is_first_build:
                raise OptionError(f"{key} is used only in some passes: a layer with weights must run in evaluation too")
            lr_mult, decay_mult = resolve_multipliers(node, key)
            parameters[name] = Parameter(name, param, options, lr_mult, decay_mult, resolve_matrix_dtype(node))
        parameter = parameters.get(name)
        shape = tuple(param.saved_shape or param.shape)
        if parameter is None or (parameter.shape != shape and not self.is_truncated):
            actual = f"has shape {parameter.shape}" if parameter else "does not exist"
            raise OptionError(f"needs a {key} of shape {shape}, but {name} {actual}", "share")
        return parameter


def validate_provided(node: Node, provided: Mapping[str, Tensor], declared: Mapping[str, Param]) -> None:
    """Raise `OptionError` unless `node` has `declared` each weight that its parent has `provided`, in that shape."""
    for key, tensor in provided.items():
        if key not in declared or tuple(declared[key].shape) != tensor.shape:
            actual = f"shape {declared[key].shape}" if key in declared else "none"
            raise OptionError(
                f"is called with a {key} of shape {tensor.shape}, but {type(node.layer).__name__} declares {actual}"
            )
