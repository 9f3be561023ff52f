"""Connects layers by name, resolves their parameters and sublayers, and emits their ops onto a tape."""

import inspect
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from leafsolve.base.arrays import POSITIONS_NAME
from leafsolve.base.errors import OptionError
from leafsolve.base.garbage_collection import suspend_garbage_collection
from leafsolve.base.terminal import format_count
from leafsolve.layers.base import Layer, Sublayer
from leafsolve.layers.containers import Block, Container, Net, NetReference, Residual, Sequential
from leafsolve.layers.losses import Criterion
from leafsolve.layers.tape import Tape
from leafsolve.net.gathering import BatchGatherer
from leafsolve.net.lengths import LengthTracker
from leafsolve.net.node import ConfigPath, NamedTensor, Node, locate_errors
from leafsolve.net.overrides import (
    resolve_layer,
    validate_overrides,
)
from leafsolve.net.packing_check import require_packing_support
from leafsolve.net.parameter_binding import ParameterBinder, validate_provided
from leafsolve.net.scope import Scope
from leafsolve.net.topology import Topology
from leafsolve.ops import Tensor
from leafsolve.params import Parameter

MAX_LAYERS = 10_000  # with repeats unrolled


class GraphBuilder:
    """Emits one pass of a net onto `tape`.

    Args:
        tape: Receives the ops.
        inputs: The net's input tensors by name.
        parameters: The parameters of an earlier build. Without them, parameters are created and options validated.
        is_truncated: Whether the sequences are shorter than those that `parameters` were created for.
        whole_batch_layers: The names of the layers that receive the samples of all ranks.
    """

    def __init__(
        self, tape: Tape, inputs: Mapping[str, Tensor], parameters: Mapping[str, Parameter] | None = None,
        is_truncated: bool = False, whole_batch_layers: Collection[str] = (),
    ) -> None:  # fmt: skip
        self._tape = tape
        if positions := inputs.get(POSITIONS_NAME):
            tape.positions = positions
            tape.expect_classes(positions, positions.shape[-1])
        self._is_first_build = parameters is None
        self._whole_batch_layers = whole_batch_layers
        named_inputs = {name: NamedTensor(name, tensor) for name, tensor in inputs.items()}
        self._topology = Topology(tape, named_inputs, dict(parameters or {}))
        self._parameter_binder = ParameterBinder(self._topology.parameters, self._is_first_build, is_truncated)
        self._length_tracker = LengthTracker(self._topology)
        self._nodes = self._topology.all_nodes
        self._global_symbols = dict(named_inputs)  # by full name
        self._aliases: dict[str, str] = {}  # the container that forwards each of these outputs as its own
        self._layer_count = 0  # without internal nodes

    @suspend_garbage_collection()
    def build(self, layers: Sequence[Layer]) -> Topology:
        """Emit `layers` in order, and return the resulting topology."""
        self._validate_layer_count(_count_layers(layers))
        self._topology.last_output = self._add_sequence(layers, (), Scope(ChainMap(self._global_symbols)), None)
        return self._topology

    def emit_isolated(self, node: Node) -> None:
        """Emit the layer of `node`, from another build, alone on new input tensors."""
        scope = Scope(ChainMap(self._global_symbols))
        isolated = self._create_node(node.copy_isolated_layer(), node.name, node.config_path, scope)
        isolated.inputs = [NamedTensor(name, tensor.create_like()) for name, tensor in node.inputs]
        self._emit_layer(isolated, scope, {})

    def emit_again(self, nodes: Sequence[Node], replacements: Mapping[Tensor, Tensor]) -> Topology:
        """Emit `nodes` of another build, with their parameters, on the `replacements` of their outside inputs."""
        tensors = dict(replacements)
        for original in nodes:
            inputs = [NamedTensor(name, tensors[tensor]) for name, tensor in original.inputs]
            node = self._nodes[original.name] = replace(original, inputs=inputs, parameters={}, outputs={}, children=[])
            self._emit_layer(node, Scope(ChainMap(self._global_symbols), namespace=node.namespace), {})
            tensors[original.output] = node.output
        return self._topology

    def _validate_layer_count(self, additional_count: int) -> None:
        if self._layer_count + additional_count > MAX_LAYERS:
            raise OptionError(f"a net may have at most {MAX_LAYERS:,} layers, counting repeats")

    # Nodes and names

    def _create_node(self, layer: Layer, short_name: str, config_path: ConfigPath, scope: Scope) -> Node:
        parent = scope.parent
        name = owner = short_name
        if parent:
            name = f"{parent.name}.{scope.repeat_prefix}{short_name}"
            owner = f"{parent.owner}.{scope.repeat_prefix}{short_name}"
        source_layer = resolve_layer(layer, name, parent)
        with locate_errors(name, config_path):
            is_output_name = name.rpartition(".")[0] in self._nodes and name in self._global_symbols
            if name in self._nodes or is_output_name:
                raise OptionError("another layer has this name", "name")
            if source_layer.share is not None:
                owner = scope.resolve_owner(source_layer.share, self._nodes)
        node = self._nodes[name] = Node(name, layer, source_layer, config_path, parent, owner, scope.namespace)
        self._layer_count += not node.is_internal
        if parent:
            parent.children.append(node)
        return node

    def _resolve_inputs(self, layer: Layer, scope: Scope, previous: NamedTensor | None) -> list[NamedTensor]:
        inputs = list(map(scope.find_symbol, layer.inputs)) if layer.inputs else [previous or scope.find_symbol("data")]
        if isinstance(layer, Criterion) and len(inputs) == 1 and not _accepts(layer.get_forward_method(), 1):
            inputs.append(self._topology.inputs.get("label") or scope.find_symbol("label"))
        return inputs

    def _emit_node(self, node: Node, short_name: str, scope: Scope, provided: Mapping[str, Tensor]) -> Any:
        """Emit `node`, publish its outputs, and return them as its `emit` does. `provided` replace its parameters."""
        if isinstance(node.layer, Container):
            result: Any = self._emit_container(node, node.layer, scope, provided)
        else:
            result = self._emit_layer(node, scope, provided)
        if self._is_first_build:
            with locate_errors(node.name, node.config_path):
                validate_overrides(node)
        if node.parent:
            prefix = node.parent.get_relative_name(node.name)
            node.parent.parameters |= {f"{prefix}.{key}": parameter for key, parameter in node.parameters.items()}
        if not isinstance(node.layer, Criterion):
            self._mark_consumed(*node.inputs)
            for suffix, tensor in node.outputs.items():
                symbol = NamedTensor(node.name + suffix, tensor)
                scope.symbols[short_name + suffix] = self._global_symbols[symbol.name] = symbol
        return result

    def _mark_consumed(self, *symbols: NamedTensor) -> None:
        for symbol in symbols:
            name: str | None = symbol.name
            while name:
                self._topology.unconsumed.pop(name, None)
                name = self._aliases.get(name)

    # Containers

    def _add_sequence(
        self, layers: Sequence[Layer], config_path: ConfigPath, scope: Scope, previous: NamedTensor | None,
        first_position: int = 1,
    ) -> NamedTensor | None:  # fmt: skip
        """Add `layers` after `previous`, and return the output of the last one that is not a criterion."""
        for index, layer in enumerate(layers):
            short_name = layer.get_name(first_position + index)
            node = self._create_node(layer, short_name, (*config_path, index), scope)
            with locate_errors(node.name, node.config_path):
                node.inputs = self._resolve_inputs(node.layer, scope, previous)
            self._emit_node(node, short_name, scope, {})
            if not isinstance(node.layer, Criterion):
                previous = scope.symbols[short_name]
                if not node.is_internal:
                    self._topology.unconsumed |= node.named_outputs
        return previous

    def _emit_container(self, node: Node, layer: Container, scope: Scope, provided: Mapping[str, Tensor]) -> Tensor:
        with node.error_context():
            validate_provided(node, provided, {})
            if len(node.inputs) > 1:
                raise OptionError(f"takes one input, not {len(node.inputs)}", "inputs")
            if isinstance(layer, NetReference):
                layer = layer.build_net()
            assert isinstance(layer, Sequential | Block)
            self._validate_layer_count(_count_layers([layer]) - 1)
        current = node.inputs[0]
        initial_count = self._layer_count
        is_training = self._tape.training
        if is_training and isinstance(layer, Net) and layer.evaluates_if_frozen:
            self._tape.training = self._has_trained_weights(node)
        for repetition in range(layer.repeat):
            if repetition == 1:  # the size of a Block is known only after its first repetition
                self._validate_layer_count((self._layer_count - initial_count) * (layer.repeat - 1))
            inner_scope = scope.enter_node(node, f"{repetition}." if layer.repeat > 1 else "")
            if isinstance(layer, Block):
                current = self._emit_block(node, inner_scope, current)
            else:
                current = self._emit_sequential(node, layer, inner_scope, current)
        self._tape.training = is_training
        self._mark_consumed(current)
        if current.name.startswith(f"{node.name}."):
            self._aliases[current.name] = node.name
        node.outputs[""] = current.tensor
        return current.tensor

    def _has_trained_weights(self, node: Node) -> bool:
        """Return whether a parameter under `node` is trained, according to the first build."""
        parameters = self._topology.parameters.items()
        return any(parameter.is_trained for name, parameter in parameters if name.startswith(f"{node.owner}."))

    def _emit_sequential(self, node: Node, layer: Sequential, scope: Scope, source: NamedTensor) -> NamedTensor:
        if isinstance(layer, Net):
            scope = replace(scope, namespace=f"{node.name}.{scope.repeat_prefix}")
            scope.symbols["data"] = source
        body = self._add_sequence(layer.layers, (*node.config_path, "layers"), scope, source)
        assert body
        if not isinstance(layer, Residual):
            return body
        shortcut_path = (*node.config_path, "shortcut")
        shortcut = self._add_sequence(layer.shortcut or [], shortcut_path, scope, source, len(layer.layers) + 1)
        assert shortcut
        return NamedTensor(node.name, self._emit_residual_sum(node, body, shortcut))

    def _emit_residual_sum(self, node: Node, body: NamedTensor, shortcut: NamedTensor) -> Tensor:
        if body.tensor.shape != shortcut.tensor.shape:
            with locate_errors(node.name, node.config_path):
                raise OptionError(
                    f"cannot add {body.tensor.shape} from {body.name} to {shortcut.tensor.shape} from {shortcut.name}: "
                    "add a shortcut that makes the shapes equal"
                )
        self._tape.label = node.op_label
        operands = self._length_tracker.fill_operands(node, [body.tensor, shortcut.tensor])
        total = self._tape.elementwise(operator.add, *operands)
        if not node.is_internal:
            self._topology.dependencies[total] = operands
        self._length_tracker.inherit_lengths(node, total, [body.tensor, shortcut.tensor])
        self._mark_consumed(body, shortcut)
        return total

    def _emit_block(self, node: Node, scope: Scope, source: NamedTensor) -> NamedTensor:
        tensor_names = {source.tensor: source.name}
        with node.error_context():
            sublayers = self._bind_sublayers(node, scope, [source.tensor], tensor_names)
            result = node.layer.emit(self._tape, source.tensor, **sublayers)
            if not isinstance(result, Tensor):
                raise OptionError(f"emit should return one tensor, not {type(result).__name__}")
            return _find_block_tensor(tensor_names, result)

    # Sublayers

    def _bind_sublayers(
        self, node: Node, scope: Scope, inputs: Sequence[Tensor], tensor_names: dict[Tensor, str]
    ) -> dict[str, Sublayer]:
        """Return a function that calls each sublayer of `node`. The calls add their outputs to `tensor_names`."""
        call_counts: Counter[str] = Counter()

        def call_sublayer(key: str, layer: Layer, /, *tensors: Tensor, **provided: Tensor) -> Any:
            if not tensors or not all(isinstance(x, Tensor) for x in (*tensors, *provided.values())):
                raise OptionError(f"the sublayer {key} should be called with one or more tensors")
            child_inputs = [self._name_sublayer_input(node, tensor, tensor_names) for tensor in tensors]
            call_counts[key] += 1
            short_name = key if call_counts[key] == 1 else f"{key}#{call_counts[key]}"
            child = self._create_node(layer, short_name, (*node.config_path, "sublayers", key), scope)
            if short_name != key:  # later calls reuse the layer and the parameters of the first
                first_call = self._nodes[child.name.rpartition("#")[0]]
                child.owner, child.source_layer = first_call.owner, first_call.source_layer
                child.layer = first_call.source_layer.copy_unbound({})
            if child.layer.inputs:
                raise OptionError(f"inputs does not apply to the sublayer {key}, whose inputs come from emit")
            child.inputs = child_inputs
            label, is_frozen = self._tape.label, self._tape.is_frozen
            result = self._emit_node(child, short_name, scope, provided)
            self._tape.label, self._tape.is_frozen = label, is_frozen
            tensor_names.update({tensor: name for name, tensor in child.named_outputs.items()})
            return result

        declared = node.layer.declare_sublayers(*(tensor.shape for tensor in inputs))
        return {key: partial(call_sublayer, key, Layer.from_config(layer)) for key, layer in declared.items()}

    def _name_sublayer_input(self, parent: Node, tensor: Tensor, tensor_names: Mapping[Tensor, str]) -> NamedTensor:
        if tensor in tensor_names or isinstance(parent.layer, Block):
            return _find_block_tensor(tensor_names, tensor)
        self._length_tracker.inherit_lengths(parent, tensor)
        return NamedTensor(parent.name, tensor)

    # Layers with ops of their own

    def _emit_layer(self, node: Node, scope: Scope, provided: Mapping[str, Tensor]) -> Any:
        layer, tape = node.layer, self._tape
        if layer.flattens_input:  # skip a preceding reshape
            node.inputs = [NamedTensor(name, tape.get_reshape_source(tensor)) for name, tensor in node.inputs]
        tape.label = node.op_label
        with node.error_context():
            inputs = self._length_tracker.fill_inputs(node)
            self._validate_signature(node, layer.weights, ", according to its `weights` method")
            weights = self._parameter_binder.bind_weights(node, provided)
            if tape.positions:
                require_packing_support(node, tape.positions.shape[-1])
            tensor_names = {tensor: name for name, tensor in node.inputs}
            arguments = weights | self._bind_sublayers(node, scope.enter_node(node), inputs, tensor_names)
            detail = f" and the arguments {', '.join(arguments)}" if arguments else ""
            self._validate_signature(node, layer.get_forward_method(), detail, *arguments)
            learnable = [parameter for parameter in node.parameters.values() if parameter.param.learnable]
            tape.is_frozen = not any(parameter.lr_mult for parameter in learnable or node.parameters.values())
            emit = self._emit_on_whole_batch if node.name in self._whole_batch_layers else self._emit_on_own_samples
            result = emit(node, inputs, self._length_tracker.bind_lengths(node), arguments)
            self._set_outputs(node, result)
            if not node.is_internal:
                sources = [*inputs, node.lengths.tensor] if node.lengths else inputs
                self._topology.dependencies |= {y: sources for y in node.outputs.values() if y not in inputs}
            self._length_tracker.track_outputs(node)

        for descendant in node.walk_descendants():  # other layers cannot read internal outputs
            for name in descendant.named_outputs:
                self._global_symbols.pop(name, None)
        return dict(zip(result, node.outputs.values(), strict=True)) if isinstance(result, dict) else node.output

    def _emit_on_own_samples(
        self, node: Node, inputs: Sequence[Tensor], lengths: Mapping[str, Tensor], arguments: Mapping[str, Any]
    ) -> Any:
        return node.layer.emit(self._tape, *inputs, **lengths, **arguments)

    def _emit_on_whole_batch(
        self, node: Node, inputs: Sequence[Tensor], lengths: Mapping[str, Tensor], arguments: Mapping[str, Any]
    ) -> Any:
        assert self._tape.shard
        gatherer = BatchGatherer(self._tape, self._tape.shard)
        inputs = list(map(gatherer.gather_samples, inputs))
        lengths = {key: gatherer.gather_samples(tensor) for key, tensor in lengths.items()}
        with gatherer.suspend_sharding():
            result = self._emit_on_own_samples(node, inputs, lengths, arguments)
        if isinstance(result, dict):
            return {key: gatherer.select_samples(y) for key, y in result.items()}
        return gatherer.select_samples(result)

    def _validate_signature(self, node: Node, method: Callable[..., object], detail: str, *keywords: str) -> None:
        """Raise `OptionError`, ending in `detail`, unless `method` accepts the inputs of `node` and `keywords`."""
        if self._is_first_build and not _accepts(method, len(node.inputs), *keywords):
            input_count = format_count(len(node.inputs), "input")
            raise OptionError(f"{type(node.layer).__name__} cannot take {input_count}{detail}", "inputs")

    def _set_outputs(self, node: Node, result: Any) -> None:
        outputs = result if isinstance(result, dict) and result else {"": result}
        batch_shape = node.inputs[0].tensor.shape[:1]
        if not all(isinstance(y, Tensor) and y.shape[:1] == batch_shape for y in outputs.values()):
            raise OptionError(
                "emit should return a tensor, or a dict of tensors, with the batch size of its input, which varies; "
                f"not {', '.join(str(getattr(y, 'shape', y)) for y in outputs.values())}"
            )
        if isinstance(node.layer, Criterion) and len(outputs) > 1:
            raise OptionError(f"a loss or metric has one output, not {len(outputs)}")
        node.outputs = {f".{key}" if index else "": tensor for index, (key, tensor) in enumerate(outputs.items())}
        for name in node.named_outputs:
            if name != node.name and name in self._nodes:
                raise OptionError(f"another layer has the name of its output {name}")


def _find_block_tensor(tensor_names: Mapping[Tensor, str], tensor: Tensor) -> NamedTensor:
    if tensor not in tensor_names:
        raise OptionError("a Block may only call its sublayers: to emit ops too, derive from Layer")
    return NamedTensor(tensor_names[tensor], tensor)


def _count_layers(layers: Sequence[Layer]) -> int:
    """Return a lower bound on the number of nodes of `layers`, without unrolling their repeats."""
    count = len(layers)
    for layer in layers:
        if isinstance(layer, Sequential):
            count += _count_layers([*layer.layers, *(getattr(layer, "shortcut", None) or ())]) * layer.repeat
        elif isinstance(layer, Block):
            count += layer.repeat
    return count


def _accepts(method: Callable[..., object], input_count: int, *keywords: str) -> bool:
    """Return whether `method` can be called with `input_count` positional arguments and `keywords`."""
    try:
        inspect.signature(method).bind(*range(input_count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
