"""Builds the graph of a job's net for its data, and validates each against the other."""

from functools import partial

from leafsolve.base.errors import OptionError, config_path_context
from leafsolve.data.preprocessing import TrainingData
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.net.validation import validate_dataset, validate_soft_labels
from leafsolve.tasks import Task, infer_task, select_task
from leafsolve.tasks.classification import Classification
from leafsolve.training.checks import validate_trainable
from leafsolve.training.class_weights import resolve_class_weights
from leafsolve.training.config import Config
from leafsolve.training.mixup import build_mixup_graph
from leafsolve.training.pretrained_inputs import adapt_pretrained_inputs, validate_segment_inputs
from leafsolve.training.target_checks import require_weighted_metrics, validate_soft_label_layers


def build_graph(config: Config, data: TrainingData) -> tuple[NetGraph, TrainingData, Task]:
    """Return the graph of `config.net`, `data` as that graph reads it, and their task.

    Class weights are resolved in `config`.
    """
    with config_path_context("net"):
        if not config.net:
            raise OptionError("net should list some layers")
        loading_task = select_task(config.data, config.net)
        config.net = loading_task.complete_layers(config.net, config.data, data.preprocessing)
        config.net = resolve_class_weights(config.net, data, config.data.batch_size)
        graph = NetGraph(config.net, data.train.get_batch_shapes(config.data.batch_size), config.precision)
    data = data.with_scaled_arrays(_list_feature_inputs(graph))
    with config_path_context("net"):
        if adapt_pretrained_inputs(graph, data, config):
            graph = NetGraph(config.net, data.train.get_batch_shapes(config.data.batch_size), config.precision)
        validate_segment_inputs(graph, data)
        validate_trainable(graph, data)
        validate_soft_label_layers(graph)
        task = infer_task(graph, data.preprocessing, config.data.task, _select_default_task(loading_task, graph, data))
        task.validate_net(graph, data.preprocessing)
    with config_path_context("data"):
        task = task.with_decision_options(config.data, data.train)
        require_weighted_metrics(graph, data, task)
        if not data.val:
            config.data.reject_rules("a run with val: 0")
    data = data.map_datasets(
        partial(validate_dataset, shapes=graph.input_shapes, index_constraints=graph.index_constraints)
    )
    for dataset in filter(None, (data.train, data.val)):
        validate_soft_labels(dataset, graph)
    with config_path_context("net"):
        graph.require_deterministic_plugins()
    if config.data.augment and config.data.augment.mixup:
        with config_path_context("data", subject="data"):
            build_mixup_graph(graph, data.train)  # validates the net before a device is opened
    return graph, data, task


def _select_default_task(loading_task: Task, graph: NetGraph, data: TrainingData) -> type[Task]:
    """Return the task for a loss that declares none: classification, if it takes named classes as indices."""
    takes_classes = (
        "label" in (*dict(graph.index_constraints), *graph.soft_label_names) and len(graph.output_shape) == 2
    )
    if takes_classes and data.preprocessing.classes:
        return Classification
    return type(loading_task)


def _list_feature_inputs(graph: NetGraph) -> list[str]:
    """Return the arrays that input scaling applies to: those that feed a layer, except targets and indices."""
    index_names = {name for name, _ in graph.index_constraints}
    layer_nodes = [node for node in graph.nodes.values() if not isinstance(node.layer, Criterion)]
    input_names = {source.name for node in layer_nodes for source in node.inputs}
    return [name for name in graph.input_shapes if name in input_names - index_names]
