"""What a net is trained to do. Each task is one module, which is registered by being in this package."""

import pkgutil
from importlib import import_module

from leafsolve.tasks.base import Task, get_task_type
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.selection import DataSection, infer_task, parse_data_options, select_task

__all__ = ["DataSection", "Task", "TaskOptions", "get_task_type", "infer_task", "parse_data_options", "select_task"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
