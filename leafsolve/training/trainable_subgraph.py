"""Caches the outputs of a net's frozen prefix for each sample, so that training runs only the remaining layers."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Dataset, IndexableArray, get_lengths_name
from leafsolve.base.errors import InputError, is_built_in
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import track_progress
from leafsolve.data.preprocessing import TrainingData
from leafsolve.layers import Layer
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.net.net import Net
from leafsolve.net.trace import Trace
from leafsolve.ops import Map
from leafsolve.ops.graph import flatten_loops
from leafsolve.training.job import Job

MAX_CACHED_FLOATS = 2**28
MIN_SAMPLE_WORK = 10**6  # below it, caching does not pay for compiling a second program


class TrainableSubgraph(NamedTuple):
    """The part of a net that training runs, and its data."""

    graph: NetGraph
    data: TrainingData


def select_trainable_subgraph(job: Job, net: Net) -> TrainableSubgraph:
    """Return the whole net, unless most of its work is frozen and would be repeated on the same samples."""
    graph, data = net.graph, job.data
    whole_net = TrainableSubgraph(graph, data)
    is_cheap = (
        graph.work_estimate < MIN_SAMPLE_WORK * graph.batch_size
        or job.schedule.max_iter <= job.schedule.iterations_per_epoch
    )
    is_fully_trained = all(weight.is_trained for weight in graph.parameters.values() if weight.param.learnable)
    has_random_inputs = job.config.data.augment or data.train.is_lazy
    if is_cheap or is_fully_trained or has_random_inputs or not job.task.can_cache_features:
        return whole_net
    subgraph = _remove_layers(graph, _find_cacheable_layers(graph))
    if not subgraph or subgraph.work_estimate > graph.work_estimate / 2:
        return whole_net
    sample_floats = sum(math.prod(shape[1:]) for name, shape in subgraph.input_shapes.items() if name in graph.nodes)
    sample_count = data.train.total_count + (data.val.total_count if data.val else 0)
    if sample_floats * sample_count > MAX_CACHED_FLOATS:
        return whole_net
    return TrainableSubgraph(subgraph, data.map_datasets(partial(_cache_outputs, net, subgraph, job.ranks)))


def _find_cacheable_layers(graph: NetGraph) -> set[str]:
    """Return the top-level layers whose output in training depends on the sample alone."""
    stateful_or_random = {
        op.label
        for op in flatten_loops(Trace(graph, training=True).tape.ops)
        if not isinstance(op, Map)
        or any(output.persistent for output in op.outputs)
        or any(node.op == "random" for node in op.nodes)
    }
    producers: dict[str, str] = {}  # the top-level layer that contains each output
    cacheable: set[str] = set()
    top_level_name = ""
    for name, node in graph.nodes.items():
        if node.parent is None:
            top_level_name = name
            cacheable.add(name)
        producers |= {name + suffix: top_level_name for suffix in node.outputs}
        if (
            any(weight.is_trained for weight in node.parameters.values())
            or not all(is_built_in(type(member.layer)) for member in (node, *node.walk_descendants()))
            or isinstance(node.layer, Criterion)
            or name in stateful_or_random
            or any(producers.get(source.name, top_level_name) not in cacheable for source in node.inputs)
        ):
            cacheable.discard(top_level_name)
    return cacheable


def _remove_layers(graph: NetGraph, layer_names: set[str]) -> NetGraph | None:
    """Return a graph with the same weights, in which the outputs of `layer_names` are input arrays."""
    layers: list[Layer] = [
        node.source_layer.model_copy(update={"name": name, "inputs": [source.name for source in node.inputs]})
        for name, node in graph.nodes.items()
        if node.parent is None and name not in layer_names
    ]
    shapes = dict(graph.input_shapes)
    for name in layer_names:
        shapes[name] = graph.layer_output_shapes[name]
        if lengths := graph.topology.lengths.get(graph.nodes[name].output):
            if lengths.tensor in graph.topology.length_formulas:  # only arrays of the data can be passed on
                return None
            shapes[get_lengths_name(name)] = lengths.tensor.shape
    try:
        subgraph = NetGraph(layers, shapes, graph.precision)
    except InputError:  # a remaining layer shares a removed layer's weights, or reads an output inside one
        return None
    subgraph.parameters = graph.parameters
    return subgraph


def _cache_outputs(net: Net, subgraph: NetGraph, ranks: ProcessGroup, data: Dataset) -> Dataset:
    """Run the removed layers on `data`, and return the dataset that `subgraph` reads."""
    graph = net.graph
    names = [name for name in subgraph.input_shapes if name in graph.nodes]
    indices = np.arange(data.total_count) if data.indices is None else data.indices
    local_indices = indices[ranks.get_local_range(len(indices))]
    if (data_lengths := data.arrays.get(get_lengths_name("data"))) is not None:  # sorted to minimize padding
        local_indices = local_indices[np.argsort(data_lengths[local_indices], kind="stable")]
    outputs = {name: np.zeros((data.total_count, *subgraph.input_shapes[name][1:]), np.float32) for name in names}
    local_data = replace(data, indices=local_indices)
    batches = net.inference.predict_batches(local_data, names)
    batch_count = math.ceil(len(local_data) / net.inference.choose_batch_size(local_data))
    start = 0
    for batch in track_progress(batches, "Running the frozen layers", batch_count):
        for name, array in batch.items():
            outputs[name][local_indices[start : start + len(array)]] = array
        start += len(array)
    arrays: dict[str, IndexableArray] = dict(data.arrays)
    for name in names:
        arrays[name] = ranks.all_reduce_sum(outputs[name])
        if lengths := graph.topology.lengths.get(graph.nodes[name].output):
            arrays[get_lengths_name(name)] = data.arrays[lengths.name]
    return replace(data, arrays=arrays, file_paths=None).select_arrays(subgraph.input_shapes)
