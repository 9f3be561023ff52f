"""The task of a net whose output has no interpretation, such as an encoder's."""

from leafsolve.tasks.base import Task


class Raw(Task):
    """Targets are numbers that are used as they are, and predictions are the net's output."""
