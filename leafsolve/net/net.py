"""A net on a device."""

from __future__ import annotations

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from leafsolve.base.arrays import Array, Dataset, create_dataset
from leafsolve.base.checkpoint_tensors import read_weights
from leafsolve.base.errors import DeviceMemoryError, InputError, format_suggestion, wrap_plugin_errors
from leafsolve.base.files import PathLike
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.terminal import format_list, warn
from leafsolve.layers import Layer, Sequential, containers
from leafsolve.layers.base import parse_overrides
from leafsolve.net.graph import NetGraph
from leafsolve.net.inference import Inference
from leafsolve.net.manual_passes import ManualPasses
from leafsolve.net.node import Node
from leafsolve.net.overrides import override_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Backend, DType, Shape
from leafsolve.params import Parameter, ParameterStore
from leafsolve.params.parameter import get_storage_dtype
from leafsolve.params.store import require_parameter_memory

Weights = Mapping[str, ArrayLike] | PathLike


def _get_container_weights(node: Node, loaded_names: Collection[str]) -> dict[str, ArrayLike]:
    """Return the initial weights that the layer of `node` provides, by full name, except `loaded_names`.

    Those whose shape differs in a layer with `sublayers` overrides are omitted, with a warning.
    """
    if not isinstance(node.source_layer, containers.Container):
        return {}
    weights = {f"{node.name}.{key}": value for key, value in node.source_layer.get_initial_weights().items()}
    weights = {name: value for name, value in weights.items() if name not in loaded_names}
    if not any(holder.layer.sublayers for holder in (node, *node.ancestors)):
        return weights
    resized_names = [
        parameter.name
        for parameter in node.parameters.values()
        if parameter.name in weights and np.shape(weights[parameter.name]) != parameter.shape
    ]
    if resized_names:
        warn(f"layer {node.name}: these tensors change shape, so they start from scratch: {format_list(resized_names)}")
    return {name: value for name, value in weights.items() if name not in resized_names}


def _freeze_for_prediction(graph: NetGraph, values: Mapping[str, ArrayLike], backend: Backend) -> bool:
    """Freeze the trained matrices if one of `values` is narrow, or if they do not fit. Return whether any were."""
    parameters = list(graph.parameters.values())
    matrices = [parameter for parameter in parameters if parameter.is_trained and len(parameter.param.shape) > 1]
    if all(get_storage_dtype(values.get(parameter.name)) is DType.FLOAT32 for parameter in matrices):
        with suppress(DeviceMemoryError):
            require_parameter_memory(parameters, backend)
            return False
    for parameter in matrices:
        parameter.freeze()
    return bool(matrices)


class LossValue(NDArrayOperatorsMixin):
    """The objective of one forward pass. Using it as a number waits for the device."""

    def __init__(self, read: Callable[[], Array]) -> None:
        self._read = read

    def __float__(self) -> float:
        return float(self._read()[0])

    item = __float__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(out is self for out in options.get("out", ())):  # `loss += 1` gives a new number
            del options["out"]
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return f"{self:.6g}"


class Net(containers.Net, abstract=True):
    """`layers` with their parameters on a device.

    Args:
        layers: Layers or their configs. A `Net` among them provides its current weights.
        inputs: The shape of a training batch of each array, by name.
        seed: The seed of the initializers and of random layers.
        device: As in a config.
        kernels: As in a config.
        precision: As in a config.
        backend: Replaces `device` and `kernels`.
        weights: Initial values, as a mapping of names to arrays, a safetensors file or a run directory. The other
            parameters are sampled from their initializers.
        input_gradients: The names of the inputs whose gradients `backward` returns.
        lock: Whether to reject later changes to the options of `layers`. Such changes never affect this net.
    """

    def __init__(
        self,
        layers: Sequence[Layer | Mapping[str, Any]],
        inputs: Mapping[str, Shape],
        *,
        seed: int = 0,
        device: str | int = "auto",
        kernels: str = "auto",
        precision: str = "float32",
        backend: Backend | None = None,
        weights: Weights | None = None,
        input_gradients: str | Iterable[str] = (),
        lock: bool = True,
    ) -> None:
        parsed_layers = Sequential(layers=list(layers)).layers  # type: ignore[arg-type]
        graph = NetGraph(parsed_layers, _parse_shapes(inputs), precision)
        graph.require_deterministic_plugins()
        gradient_names = _select_differentiable_inputs(graph, input_gradients)
        self._instantiate_graph(graph, backend or open_backend(device, kernels), seed, weights, lock, gradient_names)

    @classmethod
    def from_graph(
        cls, graph: NetGraph, backend: Backend, *, seed: int = 0, weights: Weights | None = None, lock: bool = True,
        is_trainable: bool = True,
    ) -> Net:  # fmt: skip
        """Return a net for `graph`, without building it again. `graph` is unchanged, and may serve other nets.

        Unless `is_trainable`, its matrices are frozen if that keeps their narrow dtypes or makes them fit the device.
        """
        net = cls.__new__(cls)
        net._instantiate_graph(graph, backend, seed, weights, lock, [], is_trainable)
        return net

    def _instantiate_graph(
        self, graph: NetGraph, backend: Backend, seed: int, weights: Weights | None, lock: bool,
        input_gradients: list[str], is_trainable: bool = True,
    ) -> None:  # fmt: skip
        layer_copies: dict[Layer, Layer] = {}  # this net's private copy of each layer
        graph = graph.copy_unbound(layer_copies)
        super().__init__(layers=graph.layers)
        self.graph = graph
        self.backend = backend
        self.seed = seed
        values = self._collect_initial_values({} if weights is None else weights)
        self._is_trainable = is_trainable or not _freeze_for_prediction(graph, values, backend)
        for name, parameter in graph.parameters.items():
            parameter.adopt_dtype(values.get(name))
        self.table = ParameterStore(graph.parameters.values(), backend)
        self.inference = Inference(graph, backend)
        self.pass_count = 0  # of training passes so far; it keys the random layers
        self._input_gradient_names = input_gradients
        self._initialize_parameters(values)
        self._bind_layers(layer_copies, lock)

    def _collect_initial_values(self, weights: Weights) -> dict[str, ArrayLike]:
        """Return `weights`, and the weights that layers provide for the other parameters."""
        if not isinstance(weights, Mapping | str | os.PathLike):
            raise InputError(
                "weights should be a path, or a mapping of names to arrays such as model.weights(), "
                f"not {type(weights).__name__}"
            )
        values = dict(weights if isinstance(weights, Mapping) else read_weights(weights))
        parameters = self.graph.parameters
        for name in values:
            if name not in parameters and not name.endswith("num_batches_tracked"):
                raise InputError(f"weights: the net has no tensor '{name}' {format_suggestion(name, parameters)}")
        for node in self.graph.all_nodes.values():
            values = _get_container_weights(node, values) | values
        return values

    def _initialize_parameters(self, values: dict[str, ArrayLike]) -> None:
        for name, array in self.table.get_arrays().items():
            parameter = self.graph.parameters[name]
            with wrap_plugin_errors(f"init of {name}", type(parameter.init)):
                array.assign(values.pop(name) if name in values else parameter.sample_initial_value(self.seed))

    def _bind_layers(self, layer_copies: Mapping[Layer, Layer], lock: bool) -> None:
        """Make `learnable_weights_*` work on the caller's layers, and on this net's copies of them."""
        parameters: dict[Layer, dict[Parameter, None]] = defaultdict(dict)
        for node in self.graph.all_nodes.values():
            for layer in (node.declared_layer, node.source_layer):
                parameters[layer].update(dict.fromkeys(node.parameters.values()))
        for original, private_copy in layer_copies.items():
            original.bind_parameters(list(parameters[private_copy]), lock)
            private_copy.bind_parameters(list(parameters[private_copy]), lock=True, is_owned=True)
        self.bind_parameters(self.table.parameters, lock=True, is_owned=True)

    def get_initial_weights(self) -> Mapping[str, StoredArray]:
        return self.table.get_stored_arrays()

    def get_layers(self) -> dict[str, Layer]:
        """Return every layer by its full name, each followed by its sublayers."""
        return {name: node.source_layer for name, node in self.graph.all_nodes.items()}

    def replace_layers(self, overrides: Mapping[str, Layer | Mapping[str, Any] | str]) -> Net:
        """Return a new net with some layers replaced. Parameters whose name and shape remain keep their values.

        Args:
            overrides: As the option `sublayers`, keyed by full layer names or by patterns.
        """
        layers = override_layers(self.graph.standalone_layers, self.graph.all_nodes, parse_overrides(overrides))
        inputs = {name: tensor.shape for name, tensor in self.graph.topology.inputs.values()}
        graph = NetGraph(layers, inputs, self.graph.precision)
        graph.require_deterministic_plugins()
        shapes = graph.parameter_shapes
        weights = {name: array for name, array in self.get_initial_weights().items() if shapes.get(name) == array.shape}
        net = Net.from_graph(graph, self.backend, seed=self.seed, weights=weights)
        net._input_gradient_names = _select_differentiable_inputs(graph, self._input_gradient_names)
        return net

    @cached_property
    def _passes(self) -> ManualPasses:
        if not self._is_trainable:
            raise InputError(
                "this net was loaded for prediction, with its matrices frozen to save memory: "
                "to train it, create another with Net([net], inputs), or name the file in a Pretrained layer"
            )
        return ManualPasses(self.graph, self.table, self.seed, self._input_gradient_names)

    def forward(self, data: ArrayLike | None = None, label: ArrayLike | None = None, **arrays: ArrayLike) -> LossValue:
        """Run a training pass on one batch, given as `data`, `label` and other `arrays`, and return its objective."""
        batch = self.inference.validate_dataset(_create_dataset(data, label, arrays))
        batch_size = self.graph.batch_size
        if len(batch) != batch_size:
            raise InputError(f"the batch should have {batch_size} samples, as `inputs` specifies, not {len(batch)}")
        self.pass_count += 1
        self._passes.start_pass(self.pass_count, batch.get_batch(np.arange(batch_size)))
        return LossValue(self.backend.read_async(self._passes.trace.losses))

    def backward(self) -> dict[str, Array]:
        """Add the gradients of the last `forward` to those of the parameters.

        Returns:
            The gradient of that pass's objective for each input in `input_gradients`, by name.
        """
        if (source := self._passes.latest_source) is None:
            raise InputError("call net.forward(...) before net.backward()")
        self._passes.backward(source)
        return {name: self.backend.read(tensor) for name, tensor in self._passes.trace.input_gradients.items()}

    def get_objective(self) -> Callable[[], float]:
        """Return a function that repeats the current update's passes, replaces the gradients and returns the loss."""

        def replay_passes() -> float:
            self.table.complete_gradients()
            replays = self.table.get_replays()
            if not replays:
                raise InputError("call net.forward(...) and net.backward() before the update")
            self.table.before_replay()
            self.table.discard_gradients()
            return sum(replay() for replay in replays) / len(replays)

        return replay_passes

    def predict(self, data: ArrayLike | None = None, **arrays: ArrayLike) -> Array:
        """Return the input of the first loss, or else the net's only output, for any number of samples."""
        name = self.graph.single_output_name
        return self._predict_outputs(_create_dataset(data, None, arrays), [name])[name]

    def outputs(self, data: ArrayLike | Mapping[str, Any], layers: str | Iterable[str] = ()) -> dict[str, Array]:
        """Return the outputs of `layers` by name, or else the net's. `data` is an array, or a mapping of arrays."""
        names = self.graph.select_outputs(layers)
        dataset = _create_dataset(None, None, data) if isinstance(data, Mapping) else _create_dataset(data, None, {})
        return self._predict_outputs(dataset, names)

    def _predict_outputs(self, dataset: Dataset, names: Sequence[str]) -> dict[str, Array]:
        return self.inference.predict(self.inference.validate_dataset(dataset, names), names)

    def evaluate(
        self, data: ArrayLike | None = None, label: ArrayLike | None = None, **arrays: ArrayLike
    ) -> dict[str, float]:
        """Return the loss and the metrics, for any number of samples."""
        return self.inference.evaluate(self.inference.validate_dataset(_create_dataset(data, label, arrays)))


def _parse_shapes(inputs: Any) -> dict[str, Shape]:
    try:
        return {name: tuple(map(operator.index, shape)) for name, shape in inputs.items()}
    except (AttributeError, TypeError):
        raise InputError(
            "inputs should give the shape of each array of a batch, such as {'data': (16, 4), 'label': (16,)}"
        ) from None


def _select_differentiable_inputs(graph: NetGraph, requested: str | Iterable[str]) -> list[str]:
    """Return the input names `requested`, if the net reads each of them as floating-point values."""
    names = [requested] if isinstance(requested, str) else list(requested)
    constraints = dict(graph.index_constraints)
    for name in names:
        if name not in graph.input_shapes:
            suggestion = format_suggestion(name, graph.input_shapes)
            raise InputError(f"input_gradients: the net reads no input named '{name}' {suggestion}")
        if name in constraints:
            raise InputError(
                f"input_gradients: '{name}' has no gradient, since layer {constraints[name].layer_name} "
                "reads it as integers"
            )
    return names


def _create_dataset(data: ArrayLike | None, label: ArrayLike | None, arrays: Mapping[str, ArrayLike]) -> Dataset:
    default_arrays = {name: array for name, array in (("data", data), ("label", label)) if array is not None}
    return create_dataset(default_arrays | dict(arrays), "the arrays")
