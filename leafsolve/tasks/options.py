"""The base class of the options that tasks add to the `data` section of a config."""

from typing import Annotated

from pydantic import AfterValidator

from leafsolve.config.types import UnitInterval
from leafsolve.data.options import DataOptions
from leafsolve.tasks.thresholds import DecisionOptions


class TaskOptions(DecisionOptions, DataOptions):
    """The `data` section of a config. A task with keys of its own declares them in a subclass."""

    task: Annotated[str, AfterValidator(str.lower)] | None = None
    max_unknown: UnitInterval | None = None  # the fraction of the text that a tokenizer may lose

    def reject_folds(self) -> None:
        """Raise `OptionError` if folds are requested for a task whose samples are in chronological order."""
        self.reject_options(f"the task {self.task}, which must validate on what comes last", "folds", "fold")
