"""Validates the soft labels and the sample weights of a job against its net and task."""

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME
from leafsolve.base.errors import OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.preprocessing import TrainingData
from leafsolve.layers import Convolution, Linear, LogSoftmax
from leafsolve.net.graph import NetGraph
from leafsolve.tasks import Task


def validate_soft_label_layers(graph: NetGraph) -> None:
    """Raise `OptionError` if a loss or metric takes logits or log-probabilities as its soft labels."""
    soft_labels = graph.topology.tape.soft_labels
    for node in graph.nodes.values():
        if isinstance(node.layer, Linear | Convolution | LogSoftmax) and node.output in soft_labels:
            with graph.all_nodes[soft_labels[node.output]].error_context():
                raise OptionError(
                    f"its soft labels should be probabilities, not the output of the {type(node.layer).__name__} "
                    f"layer {node.name}: pass that through a Softmax"
                )


def require_weighted_metrics(graph: NetGraph, data: TrainingData, task: Task) -> None:
    """Raise `OptionError` if `data` has sample weights that the metrics of `task` would ignore."""
    if SAMPLE_WEIGHT_NAME not in data.train.arrays:
        return
    metrics = task.create_metrics(graph, data.preprocessing, data.train.select_range(range(1)), ProcessGroup())
    if metrics and not getattr(metrics, "applies_sample_weights", False):
        raise OptionError(
            f"sample_weight does not apply to the task {task.name}, since {type(metrics).__name__} does not set "
            "applies_sample_weights",
            "sample_weight",
        )
