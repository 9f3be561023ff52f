"""Selects the task for a source, and profiles the source for it."""

from typing import Any

from leafsolve.data.images.masks import MaskOptions
from leafsolve.data.profiling.base import DatasetProfile, Section
from leafsolve.data.sources import open_source, open_training_source
from leafsolve.tasks import Task, get_task_type, parse_data_options


def profile_data(
    data: Any, overrides: Section, task_name: str | None, expects_text: bool = False
) -> tuple[Task, DatasetProfile]:
    """Return the task and the profile of `data`.

    Args:
        data: The value to open as a source.
        overrides: The keys of the `data` section that the user has set.
        task_name: The task, or None to infer it from the targets. The key `task` of `overrides` has precedence.
        expects_text: Whether the model to fine-tune is an imported text model.
    """
    section = open_source(data).get_config_keys() | overrides
    implied_task_name = "segmentation" if overrides.keys() & MaskOptions.get_fields().keys() else None
    if task_name := section.get("task") or task_name or implied_task_name:
        section |= get_task_type(str(task_name).lower()).get_config_keys()
    profiler = open_training_source(parse_data_options(section)).create_profiler(section, parse_data_options)
    profiler.expects_text = expects_text
    task = get_task_type(str(task_name or profiler.infer_task_name()).lower())()
    profiler.section |= task.get_config_keys()
    return task, task.create_profile(profiler)
