"""Finds the first tensor of a batch's passes that holds NaN or infinity."""

import math

from leafsolve.base.ranks import ProcessGroup
from leafsolve.layers.containers import Container
from leafsolve.layers.losses import Metric
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import Tensor, axes, max_over
from leafsolve.training.batch_loader import BatchLoader


def _list_checked_tensors(trace: TrainingTrace) -> list[tuple[str, Tensor | None]]:
    """Return the outputs, losses and gradients of `trace` in the order of computation, each with its description."""
    inputs = list(trace.inputs.values())
    nodes = [node for node in trace.nodes.values() if not isinstance(node.layer, Metric)]
    nodes.sort(key=lambda node: trace.tape.writers.get(node.output, [-1])[-1])  # a container after its layers
    tensors: list[tuple[str, Tensor | None]] = [
        (f"the output of layer {node.name}", output)
        for node in nodes
        for output in node.outputs.values()
        if output not in inputs
    ]
    tensors += [(f"the mean of layer {name}", terms.totals) for name, terms in trace.criteria.items()]
    for node in reversed(nodes):
        if not isinstance(node.layer, Container):
            sources = [weight.data for weight in node.parameters.values() if weight.is_trained]
            sources += [tensor for tensor in node.input_tensors if tensor not in inputs]
            description = f"the gradients of layer {node.name}"
            tensors += [(description, trace.backward_pass.get_gradient(source)) for source in sources]
    return tensors


def locate_non_finite_value(loader: BatchLoader, seed: int, iter_size: int, ranks: ProcessGroup) -> str | None:
    """Run the passes of the next iteration of `loader`, and describe the first tensor that is not finite."""
    backend, counters = loader.backend, loader.counters
    trace = TrainingTrace(loader.graph, shard=loader.shard, pixel_scaling=loader.stream.data.pixel_scaling)
    checked_tensors = _list_checked_tensors(trace)
    flags = Tensor.row_major((len(checked_tensors),), persistent=True)
    for index, (_, tensor) in enumerate(checked_tensors):
        if tensor is not None:
            tensor_axes = axes(tensor.shape)
            trace.tape.store([], (flags[index], max_over(tensor_axes, ~(abs(tensor[tensor_axes]) < math.inf))))
    (program,) = backend.compile(trace.ops + trace.tape.take_ops())
    for pass_index in range(iter_size):
        trace.upload_batches(backend, loader.read_batches(counters.samples + pass_index * loader.batch_size, 1))
        program(seed=seed, draw=counters.passes + pass_index + 1, adds=False)
        is_non_finite = ranks.all_reduce_sum(backend.read(flags)) > 0
        if is_non_finite.any():
            return checked_tensors[is_non_finite.argmax()][0]
    return None
