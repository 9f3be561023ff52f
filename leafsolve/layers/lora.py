"""The layers that replace the targets of `lora`. They are no types for configs: a model file holds only that option."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from leafsolve.base.errors import OptionError
from leafsolve.layers.activations import Dropout
from leafsolve.layers.base import Layer
from leafsolve.layers.convolution import Convolution
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.linear import Linear, Projection
from leafsolve.layers.lora_options import LoraOptions
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor, axes, dot_over
from leafsolve.params import Param, Uniform


class Adapter(NamedTuple):
    """One pair of matrices, whose scaled product is added to the weight `weight_key` of a layer."""

    weight_key: str
    options: LoraOptions
    holder_name: str  # of the container whose option `lora` adds it
    stack_index: int  # the number of earlier adapters of the same weight

    def _get_key(self, matrix_name: str) -> str:
        prefix = f"{self.weight_key}.".removesuffix("weight.")
        return f"{prefix}lora{self.stack_index + 1 if self.stack_index else ''}_{matrix_name}.weight"

    @property
    def keys(self) -> tuple[str, str]:
        """The parameter names of A and B, relative to the layer."""
        return self._get_key("A"), self._get_key("B")

    def declare_parameters(self, weight: Param) -> dict[str, Param]:
        """Return A and B for `weight`, with PEFT's shapes and initial values."""
        rank, (output_count, *input_shape) = self.options.rank, weight.saved_shape or weight.shape
        bound = 1 / math.sqrt(math.prod(input_shape))
        a = Param(
            (rank, *weight.shape[1:]), Uniform(min=-bound, max=bound), 1, matrix=True, saved_shape=(rank, *input_shape)
        )
        b = Param((output_count, rank, *[1] * (len(input_shape) - 1)), 0.0, 1, matrix=True)
        return dict(zip(self.keys, (a, b), strict=True))


class LoraLayer(Layer, abstract=True):
    """A layer with the parameters of `_adapters` after those of its next base class."""

    _adapters: Sequence[Adapter] = ()

    def weights(self, *shapes: Shape) -> dict[str, Param]:
        params = super().weights(*shapes)
        for adapter in self._adapters:
            params |= adapter.declare_parameters(params[adapter.weight_key])
        return params


class LoraProjection(LoraLayer, Projection, abstract=True):
    """A projection that applies each adapter to its input, so that no gradient has the shape of its weight."""

    def create_factor_layers(self, rank: int) -> tuple[Linear | Convolution, Linear | Convolution]:
        """Return the layers that apply A and B."""
        raise NotImplementedError

    def emit(self, tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None, **weights: Tensor) -> Tensor:
        updates = [self._emit_update(tape, x, a.options, *map(weights.pop, a.keys)) for a in self._adapters]
        weights |= {} if bias is None else {"bias": bias}
        y = super().emit(tape, x, weight=weight, **weights)  # last, so that the sum and what follows are its epilogue
        assert isinstance(y, Tensor)
        for update in updates:
            y = tape.elementwise(operator.add, y, update)
        return y

    def _emit_update(self, tape: Tape, x: Tensor, options: LoraOptions, a: Tensor, b: Tensor) -> Tensor:
        layer_a, layer_b = self.create_factor_layers(options.rank)
        if options.dropout:
            x = Dropout(ratio=options.dropout).emit(tape, x)
        hidden = tape.elementwise(lambda value: value * options.scale, layer_a.emit(tape, x, a))
        return layer_b.emit(tape, hidden, b)


class LoraLinear(LoraProjection, Linear, abstract=True):
    """A Linear layer with adapters."""

    def create_factor_layers(self, rank: int) -> tuple[Linear, Linear]:
        return Linear(num_output=rank, flatten=self.flatten), Linear(num_output=self.num_output, flatten=self.flatten)


class LoraConvolution(LoraProjection, Convolution, abstract=True):
    """A Convolution with adapters: A has its kernel size, stride, pad and dilation, and B is pointwise."""

    def create_factor_layers(self, rank: int) -> tuple[Convolution, Convolution]:
        geometry = {name: getattr(self, name) for name in ("kernel_size", "stride", "pad", "dilation")}
        return Convolution(num_output=rank, **geometry), Convolution(num_output=self.num_output, kernel_size=1)


class LoraGraph(LoraLayer, Graph, abstract=True):
    """A Graph that adds the adapters' products to its weights, since any operator may read those."""

    def emit(self, tape: Tape, /, *inputs: Tensor, **weights: Tensor) -> dict[str, Tensor]:
        for adapter in self._adapters:
            a, b = map(weights.pop, adapter.keys)
            weights[adapter.weight_key] = _add_product(tape, weights[adapter.weight_key], a, b, adapter.options.scale)
        return Graph.emit(self, tape, *inputs, **weights)


def _add_product(tape: Tape, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return `weight` + `scale` · `b` `a`."""
    r, o, *inputs = axes((a.shape[0], *weight.shape))
    product = dot_over([r], b[o, r, *[0] * (len(inputs) - 1)], a[r, *inputs])
    attributes: dict[str, Any] = {"order": weight.order, "row_axis": None, "first_axis": 1}
    update = tape.tensor([o, *inputs], product, **attributes)
    return tape.tensor([o, *inputs], weight[o, *inputs] + scale * update[o, *inputs], **attributes)


LORA_TYPES: dict[type[Layer], type[LoraLayer]] = {Linear: LoraLinear, Convolution: LoraConvolution, Graph: LoraGraph}


def get_adapters(layer: Layer) -> Sequence[Adapter]:
    """Return the adapters of `layer`, the earliest first."""
    return layer._adapters if isinstance(layer, LoraLayer) else ()


def list_targets(layer: Layer, name: str) -> dict[str, str]:
    """Return the key of each weight of the layer `name` that can have an adapter, by its name as a target."""
    if type(layer) not in (*LORA_TYPES, *LORA_TYPES.values()) or getattr(layer, "group", 1) > 1:
        return {}
    if not isinstance(layer, Graph):
        return {name: "weight"}
    weights = layer.definition.weights
    keys = [key for key, weight in weights.items() if weight.matrix and weight.learnable and len(weight.shape) > 1]
    return {f"{name}.{key.removesuffix('.weight')}": key for key in keys}


def add_adapters(layer: Layer, name: str, holders: Mapping[str, LoraOptions]) -> Layer:
    """Return the layer `name` with the adapters that `holders`, its ancestors by name from the innermost, give it."""
    adapters: list[Adapter] = []
    for target, key in list_targets(layer, name).items():
        names = [holder for holder in holders if target.removeprefix(f"{holder}.") in (holders[holder].targets or ())]
        adapters += [Adapter(key, holders[holder], holder, index) for index, holder in enumerate(names)]
    if not adapters:
        return layer
    if isinstance(layer, Graph) and any(adapter.options.dropout for adapter in adapters):
        raise OptionError("the adapters of a Graph are added to its weights, so lora.dropout should be 0")
    result = LORA_TYPES[type(layer)].__new__(LORA_TYPES[type(layer)])
    result.__setstate__(layer.copy_unbound({}).__getstate__())
    result._adapters = adapters
    return result
