"""Base classes for layers defined by an elementwise formula, or by NumPy code on the host."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, is_built_in, wrap_plugin_errors
from leafsolve.layers.base import Gradients, Layer, Positionwise
from leafsolve.layers.tape import Tape
from leafsolve.ops import DType, Shape, Tensor, Value
from leafsolve.ops.backward import MissingGradientError


class Elementwise(Positionwise, abstract=True):
    """Define `formula(*inputs, **weights)` on single elements. It is fused, and differentiated automatically."""

    formula: ClassVar[Callable[..., Value]]

    def get_forward_method(self) -> Callable[..., object]:
        return getattr(self, "formula", None) or super().get_forward_method()

    @property
    def supports_packing(self) -> bool:
        return self.reach == "own" and has_built_in_ops(self)

    def get_padding_value(self, shape: Shape) -> float | None:
        return 0.0 if self.reach == "all" else None

    def emit(self, tape: Tape, *inputs: Tensor, **weights: Tensor) -> Tensor:
        if not hasattr(self, "formula"):
            raise InputError(f"{self.defined_at}: layer {tape.label}: {type(self).__name__} should define formula")

        def apply_formula(*values: Value) -> Value:
            weight_values = dict(zip(weights, values[len(inputs) :], strict=True))
            return self.formula(*values[: len(inputs)], **weight_values)

        return tape.elementwise(apply_formula, *inputs, *weights.values())


class NumpyLayer(Layer, abstract=True):
    """Define `forward(*inputs, **weights)` on channel-first arrays, and `backward(grad, *inputs, **weights)`.

    `backward` returns a gradient for each input and then each weight, with None for one that has no gradient.
    `forward` is first called on a batch of ones, to infer the output shape. If it returns a dict, `grad` is a dict
    too. `self.training` is true in training passes.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    def get_forward_method(self) -> Callable[..., object]:
        return self.forward

    def emit(self, tape: Tape, *inputs: Tensor, **weights: Tensor) -> Tensor | dict[str, Tensor]:
        call = _HostCall(self, tape, inputs, weights)
        tape.call_host(call.run_forward, call.operands, call.outputs)

        @tape.backward_of(*call.outputs)
        def _(*output_gradients: Tensor) -> Gradients:
            if not hasattr(self, "backward"):
                raise MissingGradientError(f"must propagate gradients, but {self.defined_at} defines no backward pass")
            gradients = [tensor.create_like(dtype=DType.FLOAT32) for tensor in call.operands]
            tape.call_host(call.run_backward, [*output_gradients, *call.operands], gradients)
            return zip(call.operands, gradients, strict=True)

        output: Tensor | dict[str, Tensor] = call.pack_outputs(call.outputs)
        return output


class _HostCall:
    """Adapts the methods of a `NumpyLayer`, at one node in one pass, to host ops on flat lists of arrays."""

    def __init__(self, layer: NumpyLayer, tape: Tape, inputs: Sequence[Tensor], weights: Mapping[str, Tensor]) -> None:
        self.layer = copy.copy(layer)  # `forward` may keep state on `self` for `backward`
        vars(self.layer).setdefault("training", tape.training)
        self.subject = f"layer {tape.label}"
        self.weight_names = list(weights)
        self.operands = [*inputs, *weights.values()]

        with np.errstate(all="ignore"):
            example = self._call_method("forward", [np.ones(tensor.shape, np.float32) for tensor in self.operands])
        self.output_names = list(example) if isinstance(example, dict) else None
        self.outputs = [Tensor(np.shape(array)) for array in self._unpack_outputs(example)]
        for output in self.outputs:
            if output.shape[:1] != inputs[0].shape[:1]:
                raise self._create_error(f"forward should return a row for each sample, not shape {output.shape}")

    def run_forward(self, *arrays: Array) -> list[Array]:
        results = self._unpack_outputs(self._call_method("forward", arrays))
        return self._validate_results("forward", results, self.outputs)

    def run_backward(self, *arrays: Array) -> list[Array]:
        """Return the gradients of the operands, from the gradients of the outputs followed by the operands."""
        output_count = len(self.outputs)
        results = self._call_method("backward", [self.pack_outputs(arrays[:output_count]), *arrays[output_count:]])
        if results is None:
            raise self._create_error("backward returned nothing: return the gradients")
        if not isinstance(results, tuple | list):
            results = [results]
        return self._validate_results("backward", results, self.operands)

    def pack_outputs(self, values: Sequence[Any]) -> Any:
        """Return `values`, one for each output, in the structure that `forward` returns."""
        return values[0] if self.output_names is None else dict(zip(self.output_names, values, strict=True))

    def _unpack_outputs(self, result: Any) -> list[Any]:
        return [result] if self.output_names is None else [result[name] for name in self.output_names]

    def _call_method(self, method_name: str, arguments: Sequence[Any]) -> Any:
        positional_count = len(arguments) - len(self.weight_names)
        weights = dict(zip(self.weight_names, arguments[positional_count:], strict=True))
        with wrap_plugin_errors(self.subject, type(self.layer)):
            return getattr(self.layer, method_name)(*arguments[:positional_count], **weights)

    def _validate_results(self, method_name: str, results: Sequence[Any], expected: Sequence[Tensor]) -> list[Array]:
        """Return `results` as arrays with zeros for None, if they have the shapes of `expected`."""
        expected_shapes = [tensor.shape for tensor in expected]
        arrays = [
            np.zeros(shape) if result is None else np.asarray(result)
            for result, shape in zip(results, expected_shapes, strict=False)
        ]
        if len(results) != len(expected) or [array.shape for array in arrays] != expected_shapes:
            actual = _format_shapes([np.shape(result) for result in results])
            required = _format_shapes(expected_shapes)
            raise self._create_error(f"{method_name} returned shape {actual}, but needs {required}")
        return arrays

    def _create_error(self, message: str) -> InputError:
        return InputError(f"{self.layer.defined_at}: {self.subject}: {message}")


def _format_shapes(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(str, shapes))


def has_built_in_ops(layer: Layer) -> bool:
    """Return whether `layer` is built in or an `Elementwise` formula, so that it mixes no samples in evaluation."""
    return not isinstance(layer, NumpyLayer) and is_built_in(getattr(layer, "emit", Layer))
