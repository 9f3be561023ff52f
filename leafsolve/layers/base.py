"""The `Layer` base class, and overrides of a layer's options."""

import copy
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PlainValidator, WithJsonSchema

from leafsolve.base.errors import InputError, OptionError, config_path_context, is_built_in
from leafsolve.config import Registered
from leafsolve.config.options import to_plain_data
from leafsolve.config.types import NameList, NonNegativeFloat
from leafsolve.ops import Expr, Shape, Tensor, Value
from leafsolve.params import DeviceArray, Param, Parameter, ParamOptions

Gradients = Iterator[tuple[Tensor, Tensor]]
Reach = Literal["own", "earlier", "all"]
Sublayer = Callable[..., Any]  # emits a sublayer on input tensors, and returns what its `emit` returns


class PaddingError(OptionError):
    """A layer's result would depend on the padding of its input."""

    @classmethod
    def create(cls, cause: str, hint: str) -> Self:
        return cls(f"{cause}: {hint}, or set mask_padding: false on it to treat padding as data")


@dataclass(frozen=True, eq=False)
class LayerOverride:
    """An entry of the option `sublayers`: new `options` for a layer, and optionally a new type."""

    layer_type: type["Layer"] | None
    options: dict[str, Any]

    @staticmethod
    def from_config(value: Any) -> "LayerOverride":
        """Parse a mapping of options, a type name, or a layer, which sets its type and all of its options."""
        if isinstance(value, LayerOverride):
            return value
        if isinstance(value, Layer):
            options = {name: getattr(value, name) for name in value.get_fields() if name != "name"}
            if not value.inputs:
                del options["inputs"]
            return LayerOverride(type(value), options)
        if not isinstance(value, str | Mapping):
            raise OptionError(f"should be a layer type or a mapping of options, not {reprlib.repr(value)}")
        options = {"type": value} if isinstance(value, str) else {str(key): item for key, item in value.items()}
        if "name" in options:
            raise OptionError("a sublayer cannot be renamed: remove name", "name")
        layer_type = Layer.find_type(str(options.pop("type"))) if "type" in options else None
        return LayerOverride(layer_type, options)

    def to_config(self) -> dict[str, Any]:
        type_entry = {"type": self.layer_type.__name__} if self.layer_type else {}
        return type_entry | dict(to_plain_data(self.options))


def parse_overrides(entries: Any) -> dict[str, LayerOverride]:
    """Parse a mapping of layer names or patterns to overrides."""
    if not isinstance(entries, Mapping):
        raise OptionError(f"should be a mapping of layer names to options, not {reprlib.repr(entries)}")
    overrides = {}
    for key, value in entries.items():
        with config_path_context(key):
            overrides[str(key)] = LayerOverride.from_config(value)
    return overrides


_OVERRIDES_SCHEMA = {"type": "object", "additionalProperties": {"type": ["object", "string"]}}
Overrides = Annotated[dict[str, LayerOverride], PlainValidator(parse_overrides), WithJsonSchema(_OVERRIDES_SCHEMA)]


class Layer(Registered, family="layer"):
    """One node of a net.

    A subclass defines `emit(tape, *inputs, **weights)`, which records its ops on the tape and returns its output or a
    dict of outputs. `weights(*input_shapes)` declares its parameters, and `declare_sublayers(*input_shapes)` the layers
    that it calls. `emit` receives both by name.
    """

    lazy_modules = ("leafsolve.interop.pretrained",)  # which reads model files, and so depends on this package

    name: str | None = None
    inputs: NameList | None = None
    lr_mult: NonNegativeFloat = 1.0
    decay_mult: NonNegativeFloat = 1.0
    params: dict[str, ParamOptions] = {}  # noqa: RUF012 (each instance gets a copy)
    share: str | None = None
    mask_padding: bool | None = None  # None inherits from the enclosing layer, and is true at the top level
    sublayers: Overrides = {}  # noqa: RUF012

    emit: ClassVar[Callable[..., Tensor | dict[str, Tensor]]]
    weights: ClassVar[Callable[..., dict[str, Param]]] = lambda self, *shapes: {}
    declare_sublayers: ClassVar[Callable[..., dict[str, "Layer"]]] = lambda self, *shapes: {}
    _bound_parameters: list[Parameter] | None = None
    _is_owned_by_net = False  # whether this is a net's private copy of a layer
    _is_locked = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_locked and name in self.get_fields():
            raise InputError(
                f"{name} cannot change once the layer is in a Net: create another Net, "
                "and pass `weights=` to keep the trained values"
            )
        super().__setattr__(name, value)

    @property
    def flattens_input(self) -> bool:
        """Whether its output is invariant to a reshape of its input."""
        return False

    @property
    def reach(self) -> Reach:
        """The input positions that its output at one position of a sequence depends on."""
        return "all"

    @property
    def supports_packing(self) -> bool:
        """Whether it gives each sequence that `tape.positions` marks the result that the sequence has alone."""
        return self.reach == "own" and is_built_in(type(self))

    def get_inner_outputs(self) -> Mapping[str, Tensor]:
        """Return the intermediate values of its latest evaluation pass that `predict --layer` can select, by name."""
        return {}

    def get_padding_value(self, shape: Shape) -> float | None:
        """Return the value that replaces the padding of an input of `shape`, or None if the layer does not read it.

        The last axis has the positions. Raises `PaddingError` if no value gives the result of the unpadded sample.
        """
        return None if self.reach != "all" and len(shape) == 3 else 0.0

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        """Return the output's number of positions for a sample of `length`, in an input of `shape`.

        With None, an output with as many positions as the input keeps its lengths, and any other loses them.
        """
        return None

    def get_name(self, position: int) -> str:
        """Return its name, or else the default name for the 1-based `position` in a list of layers."""
        return self.name or f"{type(self).__name__.lower()}{position}"

    def get_forward_method(self) -> Callable[..., object]:
        """Return the method that defines the forward pass, as a function of the inputs and the weights."""
        if not hasattr(self, "emit"):
            raise InputError(
                f"{self.defined_at}: {type(self).__name__} should define formula as an Elementwise, "
                "forward as a NumpyLayer, or emit"
            )
        return partial(self.emit, None)

    def _get_layer_options(self) -> dict[str, "Layer | list[Layer]"]:
        """Return the options whose value is a layer or a list of layers."""
        options: dict[str, Layer | list[Layer]] = {}
        for name in self.get_fields():
            value = getattr(self, name, None)
            items = value if isinstance(value, list) else [value]
            if items and all(isinstance(item, Layer) for item in items):
                options[name] = getattr(self, name)
        return options

    def _map_nested_layers(self, function: Callable[["Layer"], "Layer"]) -> Self:
        """Return a copy with `function` applied to each layer in its options."""
        result = copy.copy(self)
        for name, value in self._get_layer_options().items():
            vars(result)[name] = list(map(function, value)) if isinstance(value, list) else function(value)
        return result

    def walk_nested_layers(self) -> Iterator["Layer"]:
        """Yield the layers in its options, at any depth."""
        for value in self._get_layer_options().values():
            for layer in value if isinstance(value, list) else [value]:
                yield layer
                yield from layer.walk_nested_layers()

    def copy_unbound(self, copies: dict["Layer", Any]) -> Self:
        """Return a copy that belongs to no net. `copies` memoizes it and the copies of its nested layers."""
        if self not in copies:
            result = self._map_nested_layers(lambda layer: layer.copy_unbound(copies))
            result._bound_parameters = None
            result._is_owned_by_net = False
            result._is_locked = False
            copies[self] = result
        return copies[self]  # type: ignore[no-any-return]

    def to_standalone(self) -> "Layer":
        """Return an equivalent layer that refers to no other file, for a model file to hold."""
        return self._map_nested_layers(lambda layer: layer.to_standalone())

    def bind_parameters(self, parameters: list[Parameter], lock: bool, is_owned: bool = False) -> None:
        """Make `learnable_weights_*` list `parameters`, unless another net owns this layer.

        Args:
            parameters: The parameters of this layer and of its sublayers.
            lock: Whether to reject later changes to its options.
            is_owned: Whether this is the net's private copy, which no later net may rebind.
        """
        if not self._is_owned_by_net:
            self._bound_parameters = parameters
            self._is_owned_by_net = is_owned
            self._is_locked = lock or self._is_locked

    def _get_learnable_parameters(self) -> list[Parameter]:
        if self._bound_parameters is None:
            raise InputError(f"this {type(self).__name__} has no weights yet: put it in a Net first")
        return [parameter for parameter in self._bound_parameters if parameter.param.learnable]

    def learnable_weights_names(self) -> list[str]:
        """Return the saved name of each learnable parameter, frozen ones included."""
        return [parameter.name for parameter in self._get_learnable_parameters()]

    def learnable_weights_data(self) -> list[DeviceArray]:
        """Return the values of each learnable parameter."""
        return [DeviceArray(parameter, parameter.data) for parameter in self._get_learnable_parameters()]

    def learnable_weights_gradients(self) -> list[DeviceArray]:
        """Return the gradient of each learnable parameter. A frozen parameter's is always zero."""
        return [parameter.store.get_gradient(parameter) for parameter in self._get_learnable_parameters()]

    def learnable_weights_lr(self) -> list[float]:
        """Return the learning rate multiplier of each learnable parameter."""
        return [parameter.lr_mult for parameter in self._get_learnable_parameters()]


class Positionwise(Layer, abstract=True):
    """A layer that processes each position of a sequence independently."""

    @property
    def reach(self) -> Reach:
        return "own"


class Padded(Layer, abstract=True):
    """A layer whose `emit` takes `lengths`: the unpadded length of each sample of its last input, or None."""

    lengths: str | None = None

    @property
    def uses_lengths(self) -> bool:
        return True
