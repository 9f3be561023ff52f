"""Chooses the task of a config or of a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, GetJsonSchemaHandler, create_model

from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.data.column_formats import get_declared_formats
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.tables.options import normalize_column_name
from leafsolve.layers import Layer, LogSoftmax, Loss, Sequential, Softmax
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_output_layer, get_task_type, get_task_types
from leafsolve.tasks.classification import Classification
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.regression import Regression
from leafsolve.tasks.spans import Spans


def parse_data_options(section: Any) -> TaskOptions:
    """Parse the `data` section of a config with the options of the task that it names."""
    if not isinstance(section, Mapping):
        return TaskOptions.from_config(section)
    name = section.get("task")
    options_type = TaskOptions if name is None else get_task_type(str(name).lower()).options_type
    for task_type in get_task_types().values():
        for key in task_type.options_type.get_fields():
            if section.get(key) is not None and key not in options_type.get_fields():
                raise OptionError(f"{key} does not apply to data without task: {task_type.name}", key)
    return options_type.from_config(section)


class _SchemaOfAllTasks:
    """Gives the `data` section a JSON schema with the keys of every task."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        fields: dict[str, Any] = {
            key: (field.annotation, field)
            for task_type in get_task_types().values()
            for key, field in task_type.options_type.get_fields().items()
        }
        merged = create_model("DataOptions", __base__=TaskOptions, __doc__=TaskOptions.__doc__, **fields)
        merged.model_rebuild()
        return handler(merged.__pydantic_core_schema__)


DataSection = Annotated[TaskOptions, BeforeValidator(parse_data_options), _SchemaOfAllTasks()]


def select_task(options: TaskOptions, layers: Iterable[Layer]) -> Task:
    """Return the task that loads the data of a config.

    That is `options.task`, or else the one declared by the first loss that takes `label`. If that loss declares none,
    it is classification for a target column declared as a category, and regression otherwise.
    """
    loss = _find_label_loss(layers)
    if options.task:
        task_type = get_task_type(options.task)
        if task_type.is_implied_by_loss and loss and loss.task not in (None, task_type.name):
            raise OptionError(
                f"task is {options.task}, but the loss {type(loss).__name__} is for {loss.task}: remove task, or use "
                f"a loss such as {task_type.default_loss}",
                "data",
                "task",
            )
        return task_type.from_loss(loss)
    if loss and loss.task:
        return _get_declared_type(loss, loss.task).from_loss(loss)
    formats = get_declared_formats(options)
    target_types = [formats[normalize_column_name(name)].type for name in options.target or ()]
    return Classification() if loss and target_types == ["category"] else Regression()


def complete_options(options: TaskOptions, task: Task) -> TaskOptions:
    """Return `options` with the defaults of the keys of `task`, which they lack if only a loss has declared it."""
    if isinstance(options, task.options_type):
        return options
    values = {key: getattr(options, key) for key in options.get_fields()}
    return task.options_type.from_config(values | {"task": task.name})


def infer_task(
    graph: NetGraph, preprocessing: Preprocessing, name: str | None = None, default: type[Task] = Regression
) -> Task:
    """Return the task to save in a new model.

    Args:
        graph: The model's net.
        preprocessing: The model's preprocessing.
        name: The task that the config names, if any.
        default: The task of a net whose loss declares none.
    """
    layer = get_output_layer(graph)
    task_type = default
    if name := name or preprocessing.inputs.task:
        task_type = get_task_type(name)
    elif isinstance(layer, Loss) and layer.task:
        task_type = _get_declared_type(layer, layer.task)
    elif isinstance(layer, Softmax | LogSoftmax) or (
        preprocessing.classes and not graph.losses and len(graph.output_shape) == 2
    ):
        task_type = Classification
    elif preprocessing.classes and preprocessing.inputs.get_text_encoder() and not graph.losses:
        task_type = Spans
    return task_type.from_graph(graph, preprocessing)


def _find_label_loss(layers: Iterable[Layer]) -> Loss | None:
    """Return the first loss that takes the array `label`."""
    for layer in layers:
        if isinstance(layer, Sequential) and (loss := _find_label_loss(layer.layers)):
            return loss
        if isinstance(layer, Loss) and (len(layer.inputs or []) < 2 or "label" in (layer.inputs or [])):
            return layer
    return None


def _get_declared_type(loss: Loss, name: str) -> type[Task]:
    task_types = get_task_types()
    if name not in task_types:
        raise InputError(
            f"{loss.defined_at}: {type(loss).__name__} declares the unknown task '{name}' "
            f"{format_suggestion(name, task_types)}"
        )
    return task_types[name]
