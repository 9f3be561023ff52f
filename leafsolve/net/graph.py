"""A net without a device: its nodes, its parameters, and its requirements on the data."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import get_args

from leafsolve.base.arrays import LABEL_MASK_NAME, SAMPLE_WEIGHT_NAME
from leafsolve.base.errors import InputError, OptionError, format_suggestion, is_built_in
from leafsolve.base.terminal import format_list
from leafsolve.config.types import Precision
from leafsolve.layers.base import Layer
from leafsolve.layers.containers import Container
from leafsolve.layers.custom import NumpyLayer, has_built_in_ops
from leafsolve.layers.determinism import require_deterministic_trace
from leafsolve.layers.losses import Loss
from leafsolve.layers.tape import Tape
from leafsolve.net.builder import GraphBuilder
from leafsolve.net.node import Node, get_specific_options
from leafsolve.net.padding_check import require_padding_invariance
from leafsolve.net.topology import Topology
from leafsolve.ops import Host, Op, Shape, Tensor
from leafsolve.ops.graph import flatten_loops


class NetGraph:
    """The validated graph of `layers`. Build it once: `Net.from_graph` and every pass reuse it.

    Args:
        layers: The top-level layers, in order.
        inputs: The shape of a batch of each available array.
        precision: The precision of training passes.
    """

    def __init__(self, layers: Sequence[Layer], inputs: Mapping[str, Shape], precision: str = "float32") -> None:
        if precision not in get_args(get_args(Precision)[0]):
            raise OptionError(f"precision should be float32, mixed or bfloat16, not '{precision}'")
        batch_sizes = {shape[:1] for shape in inputs.values()}
        if len(batch_sizes) != 1 or any(min(shape, default=0) <= 0 for shape in inputs.values()):
            raise OptionError(f"inputs should have one batch size and no empty axis, not {dict(inputs)}")
        self.layers = list(layers)
        self.precision = precision
        self.batch_size = next(iter(inputs.values()))[0]

        tape = Tape(training=False)
        tensors = {name: Tensor(shape) for name, shape in inputs.items()}
        self._set_topology(GraphBuilder(tape, tensors).build(self.layers))
        self._validate_distinct_layers()
        self.standalone_layers = [layer.to_standalone() for layer in self.layers]  # so that no pass reads a file again
        topology = self.topology
        self.output_names = list(topology.outputs)
        self.output_name = topology.output.name  # the first of `output_names`
        self.output_shape = topology.output.tensor.shape
        self.layer_output_shapes = {name: tensor.shape for name, tensor in topology.layer_outputs.items()}
        self.work_estimate = sum(op.work_estimate for op in tape.ops)  # of a forward pass
        self.criterion_weights = {
            name: layer.loss_weight if isinstance(layer, Loss) else None
            for name, (_, layer) in topology.criteria.items()
        }
        sources = [source for node in self.all_nodes.values() for source in (*node.inputs, node.lengths) if source]
        used_tensors = topology.find_dependencies([*(source.tensor for source in sources), *topology.padding_values])
        if LABEL_MASK_NAME in tensors and tensors.get("label") in used_tensors:
            used_tensors.add(tensors[LABEL_MASK_NAME])
        if SAMPLE_WEIGHT_NAME in tensors and topology.criteria:
            used_tensors.add(tensors[SAMPLE_WEIGHT_NAME])
        if tape.positions:
            used_tensors.add(tape.positions)
        self.input_shapes = {name: shape for name, shape in inputs.items() if tensors[name] in used_tensors}
        for node in self.all_nodes.values():
            if not is_built_in(type(node.layer)) and not isinstance(node.layer, Container):
                require_padding_invariance(node, topology)
        topology.lengths = {x: lengths for x, lengths in topology.lengths.items() if lengths.tensor in used_tensors}
        self.index_constraints = [
            (name, constraint)
            for name in self.input_shapes
            for tensor, constraint in tape.index_constraints
            if tensor is tensors[name]
        ]
        self.soft_label_names = [name for name in self.input_shapes if tensors[name] in tape.soft_labels]

    def _set_topology(self, topology: Topology) -> None:
        self.topology = topology  # of an evaluation pass
        self.parameters = topology.parameters
        self.nodes = topology.nodes
        self.all_nodes = topology.all_nodes
        self.losses = topology.losses

    def _validate_distinct_layers(self) -> None:
        nodes = [node for node in self.nodes.values() if node.parameters and node.parent is None]
        use_counts = Counter(node.source_layer for node in nodes)
        for node in reversed(nodes):
            if use_counts[node.source_layer] > 1:
                raise OptionError(
                    f"layer {node.name} is an object listed twice: create another, with `share` to tie their weights"
                )

    def copy_unbound(self, layer_copies: dict[Layer, Layer]) -> NetGraph:
        """Return a copy with its own layers and unallocated parameters. `layer_copies` receives the copied layers."""
        result = copy.copy(self)
        result.layers = [layer.copy_unbound(layer_copies) for layer in self.layers]
        result._set_topology(self.topology.copy_unbound(layer_copies))
        return result

    def emit_pass(self, tape: Tape, inputs: Mapping[str, Tensor], is_truncated: bool = False) -> Topology:
        """Emit a forward pass on `inputs` with this graph's parameters. See `GraphBuilder` for the arguments."""
        gathering_layers = self.whole_batch_layers if tape.shard else ()
        return GraphBuilder(tape, inputs, self.parameters, is_truncated, gathering_layers).build(self.standalone_layers)

    def resize_inputs(self, sample_shapes: Mapping[str, Shape]) -> NetGraph | None:
        """Return a graph with the same parameters for single samples of `sample_shapes`, or None if they do not fit."""
        inputs = {name: (1, *sample_shapes.get(name, shape[1:])) for name, shape in self.input_shapes.items()}
        try:
            resized = NetGraph(self.standalone_layers, inputs)
        except InputError:
            return None
        for name, parameter in self.parameters.items():
            if parameter.param.shape != resized.parameters[name].param.shape:
                return None
        resized.parameters = self.parameters
        return resized

    @property
    def single_output_name(self) -> str:
        """The name of the first loss's input, or else of the net's only output."""
        if len(self.output_names) > 1 and not self.losses:
            raise InputError(
                f"the net has the outputs {format_list(self.output_names)}: choose one with --layer, "
                "or write them all to a .npz file; in Python, use `outputs`"
            )
        return self.output_name

    def select_outputs(self, layers: str | Iterable[str]) -> list[str]:
        """Return the validated output names `layers`, or the net's outputs if there are none."""
        names = [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
        for name in names:
            if name not in self.layer_output_shapes:
                suggestion = format_suggestion(name, self.layer_output_shapes)
                raise InputError(f"the net has no layer or output '{name}' {suggestion}")
        return names or self.output_names

    @property
    def parameter_shapes(self) -> dict[str, Shape]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def plugin_layers(self) -> list[Layer]:
        """Each layer of a plug-in type that is a node, or an option of one."""
        layers = [layer for node in self.all_nodes.values() for layer in (node.declared_layer, node.source_layer)]
        layers += [nested for layer in self.layers for nested in layer.walk_nested_layers()]
        return [layer for layer in dict.fromkeys(layers) if not is_built_in(type(layer))]

    @property
    def distinct_plugin_nodes(self) -> list[Node]:
        """The first node of each plug-in layer with distinct options or input shapes."""
        nodes: dict[str, Node] = {}
        for node in self.all_nodes.values():
            layer = node.source_layer
            if not is_built_in(type(layer)) and not isinstance(layer, Container):
                input_shapes = [tensor.shape for tensor in node.input_tensors]
                nodes.setdefault(repr((get_specific_options(layer), input_shapes)), node)
        return list(nodes.values())

    def require_deterministic_plugins(self) -> None:
        """Raise `InputError` if a plug-in layer samples random numbers on the host while it is traced."""
        for node in self.distinct_plugin_nodes:
            if not isinstance(node.layer, NumpyLayer):
                require_deterministic_trace(
                    partial(_emit_in_both_modes, node),
                    f"{node.layer.defined_at}: layer {node.name}",
                    "for noise, define emit and use tape.uniform or tape.normal",
                )

    def validate_serializable(self) -> None:
        """Raise `InputError` unless a model file can restore every plug-in layer from its options."""
        for layer in self.plugin_layers:
            layer.copy_unbound({}).validate_serializable()

    @cached_property
    def mixes_samples(self) -> bool:
        """Whether a plug-in may make one sample's output depend on the other samples of the batch, in evaluation."""
        return bool(self._find_mixing_ops(Tape(training=False)))

    @cached_property
    def whole_batch_layers(self) -> set[str]:
        """The layers that must see the samples of all ranks in training: `across_ranks` covers only sums."""
        tape = Tape(training=True)
        return {
            op.label
            for op in self._find_mixing_ops(tape)
            if op.label not in tape.all_reducing_labels or any(y.row_axis is not None for y in op.outputs)
        }

    def _find_mixing_ops(self, tape: Tape) -> list[Op]:
        """Emit a pass onto `tape`, and return the plug-ins' ops that mix samples, or that run on the host and may."""
        labels = {node.op_label for node in self.all_nodes.values() if not has_built_in_ops(node.layer)}
        if not labels:
            return []
        batch_size = self.batch_size + 1  # which also detects a layer that assumes a fixed batch size
        self.emit_pass(tape, {name: Tensor((batch_size, *shape[1:])) for name, shape in self.input_shapes.items()})
        return [
            op for op in flatten_loops(tape.ops) if op.label in labels and (isinstance(op, Host) or op.mixes_samples)
        ]


def _emit_in_both_modes(node: Node) -> list[Op]:
    """Return the ops of `node` alone, for training and then for evaluation."""
    tapes = [Tape(training=True), Tape(training=False)]
    for tape in tapes:
        GraphBuilder(tape, {}).emit_isolated(node)
    return [op for tape in tapes for op in tape.ops]
