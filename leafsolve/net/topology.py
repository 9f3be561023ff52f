"""The nodes of a net and the tensors that connect them, for one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from leafsolve.layers.base import Layer
from leafsolve.layers.losses import Criterion, Loss
from leafsolve.layers.tape import Tape
from leafsolve.net.node import NamedTensor, Node
from leafsolve.ops import Tensor, Value
from leafsolve.ops.graph import eliminate_dead_ops
from leafsolve.params import Parameter


@dataclass(eq=False)
class Topology:
    """What `GraphBuilder` produces. The cached properties are valid once it has finished."""

    tape: Tape
    inputs: dict[str, NamedTensor]
    parameters: dict[str, Parameter]
    all_nodes: dict[str, Node] = field(default_factory=dict)  # in order of emission, parents first
    dependencies: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # the inputs of each graph-level output
    lengths: dict[Tensor, NamedTensor] = field(default_factory=dict)  # the sequence lengths of each padded tensor
    lost_lengths: dict[Tensor, str] = field(default_factory=dict)  # the layer after which they are unknown
    length_formulas: dict[Tensor, Callable[..., Value]] = field(default_factory=dict)  # of their `dependencies`
    padding_values: dict[Tensor, float] = field(default_factory=dict)  # of each tensor whose padding is filled
    unconsumed: dict[str, Tensor] = field(default_factory=dict)  # the outputs that no layer but a criterion reads
    last_output: NamedTensor | None = None  # of the last top-level layer that is not a criterion

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The graph-level nodes: all but the internal ones, such as the projections of an Attention layer."""
        return {name: node for name, node in self.all_nodes.items() if not node.is_internal}

    @cached_property
    def losses(self) -> list[Node]:
        return [node for node in self.nodes.values() if isinstance(node.layer, Loss)]

    @cached_property
    def criteria(self) -> dict[str, tuple[Node, Criterion]]:
        """Each reported loss or metric, with the node that has its inputs. A classification loss adds accuracy."""
        criteria = {name: (node, node.layer) for name, node in self.nodes.items() if isinstance(node.layer, Criterion)}
        for node, layer in list(criteria.values()):
            if isinstance(layer, Loss) and (metric := layer.get_accuracy_metric()):
                criteria.setdefault("accuracy", (node, metric))
        return criteria

    @cached_property
    def output(self) -> NamedTensor:
        """The primary output: the input of the first loss, or else the output of the last layer."""
        if self.losses:
            return self.losses[0].inputs[0]
        return self.last_output or next(iter(self.criteria.values()))[0].inputs[0]

    @cached_property
    def outputs(self) -> dict[str, Tensor]:
        """The net's outputs: the primary one, the predictions of the other losses, and unconsumed outputs."""
        target_names = {source.name for node, _ in self.criteria.values() for source in node.inputs[1:]}
        predictions = dict([self.output, *(node.inputs[0] for node in self.losses)])
        return predictions | {name: tensor for name, tensor in self.unconsumed.items() if name not in target_names}

    @cached_property
    def layer_outputs(self) -> dict[str, Tensor]:
        """Every output with one row for each sample, by name. Inner outputs also have their unqualified names."""
        batch_size = self.output.tensor.shape[0]
        outputs = {name: y for node in self.all_nodes.values() for name, y in node.named_outputs.items()}
        for node in self.all_nodes.values():
            for key, y in node.layer.get_inner_outputs().items():
                outputs.setdefault(f"{node.name}.{key}", y)
                outputs.setdefault(key, y)
        return {name: y for name, y in outputs.items() if y.shape[0] == batch_size} | self.outputs

    def find_dependencies(self, outputs: Iterable[Tensor]) -> set[Tensor]:
        """Return `outputs`, and the inputs and layer outputs that they depend on."""
        required = set(outputs)
        for tensor, sources in reversed(self.dependencies.items()):
            if tensor in required:
                required.update(sources)
        return required

    def find_required_inputs(self, output_names: Iterable[str]) -> set[str]:
        """Return the names of the inputs that the ops of the layer outputs `output_names` read."""
        live_tensors = {self.layer_outputs[name].root for name in output_names}
        eliminate_dead_ops(self.tape.ops, live_tensors)
        return {name for name, source in self.inputs.items() if source.tensor in live_tensors}

    def copy_unbound(self, layer_copies: dict[Layer, Layer]) -> Topology:
        """Return a copy with its own nodes, layers and unallocated parameters. `layer_copies` memoizes the layers."""
        parameters = {name: parameter.copy_unbound() for name, parameter in self.parameters.items()}
        nodes: dict[str, Node] = {}
        for name, node in self.all_nodes.items():
            parent = nodes[node.parent.name] if node.parent else None
            nodes[name] = replace(
                node,
                declared_layer=node.declared_layer.copy_unbound(layer_copies),
                source_layer=node.source_layer.copy_unbound(layer_copies),
                parent=parent,
                parameters={key: parameters[parameter.name] for key, parameter in node.parameters.items()},
                children=[],
            )
            nodes[name].layer = node.layer
            if parent:
                parent.children.append(nodes[name])
        return replace(self, parameters=parameters, all_nodes=nodes)
