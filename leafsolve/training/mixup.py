"""Adapts a net to the mixed targets of `augment.mixup`."""

import math

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError, OptionError
from leafsolve.net.graph import NetGraph


def count_label_classes(graph: NetGraph) -> int | None:
    """Return the number of classes that `label` indexes, or None if `graph` does not read it as indices."""
    constraint = dict(graph.index_constraints).get("label")
    return constraint.limit if constraint else None


def build_mixup_graph(graph: NetGraph, data: Dataset) -> NetGraph:
    """Return a graph with the weights of `graph`, whose `label` is class probabilities if it was a class index."""
    shapes, class_count = graph.input_shapes, count_label_classes(graph)
    if "label" in data.image_array_names or (class_count and math.prod(shapes["label"][1:]) > 1):
        raise OptionError("mixup does not apply to masks or sequences of labels: remove it", "augment", "mixup")
    if names := [name for name, _ in graph.index_constraints if name != "label"]:
        raise OptionError(f"mixup cannot mix '{names[0]}', which the net reads as indices", "augment", "mixup")
    if not class_count:
        return graph
    try:
        soft_graph = NetGraph(graph.layers, shapes | {"label": (graph.batch_size, class_count)}, graph.precision)
    except InputError as error:
        raise OptionError(f"mixup needs a net that takes soft labels: {error}", "augment", "mixup") from None
    if count_label_classes(soft_graph):
        raise OptionError("mixup needs soft labels, but the net reads 'label' as indices", "augment", "mixup")
    soft_graph.parameters = graph.parameters
    return soft_graph
