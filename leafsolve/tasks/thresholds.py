"""Decision thresholds: how they are written, and how a rule selects one on validation data."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PlainValidator

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_number
from leafsolve.config import Options
from leafsolve.tasks.ranking import rank_samples

DEFAULT_THRESHOLD = 0.5
MAXIMIZED_METRICS = ("f1", "balanced_accuracy")
REQUIREMENT_PATTERN = re.compile(r"(recall|precision)\s*(?:>=|[=: ])\s*(1(?:\.0*)?|0?\.0*[1-9]\d*)")


def _parse_threshold(value: Any) -> float | str:
    """Return a probability, or a rule in its canonical spelling."""
    text = str(value).strip().lower()
    if text in MAXIMIZED_METRICS:
        return text
    if match := REQUIREMENT_PATTERN.fullmatch(text):
        return f"{match[1]}={float(match[2])}"
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(
        "should be a probability from 0 to 1, f1, balanced_accuracy, or a minimum such as recall=0.9 or precision=0.5"
    )


def _parse_option(value: Any) -> float | str | dict[str, float | str]:
    if isinstance(value, Mapping):
        return {str(name): _parse_threshold(item) for name, item in value.items()}
    return _parse_threshold(value)


# A float is a probability, and a string is a rule that is yet to select one.
Threshold = Annotated[float | str, PlainValidator(_parse_threshold, json_schema_input_type=float | str)]
_Option = float | str | dict[str, float | str]
ThresholdOption = Annotated[_Option, PlainValidator(_parse_option, json_schema_input_type=_Option)]


def select_threshold(rule: str, probabilities: Array, is_positive: Array, weights: Array) -> float:
    """Return the threshold that is best by `rule`, or `DEFAULT_THRESHOLD` if the samples are all of one class.

    It lies halfway between two of `probabilities`, so that rounding errors change no decision.
    """
    ranking = rank_samples(probabilities, is_positive, weights)
    if ranking is None or not ranking.false_positives[-1]:
        return DEFAULT_THRESHOLD
    scores, true_positives, false_positives = ranking
    precisions, recalls = ranking.precisions, ranking.recalls
    metric, _, minimum = rule.partition("=")
    if metric == "f1":
        objective = true_positives / (true_positives + false_positives + true_positives[-1])
    elif metric == "balanced_accuracy":
        objective = recalls - false_positives / false_positives[-1]
    elif metric == "recall":
        objective = np.where(recalls >= float(minimum), precisions, -1)
    else:  # an unattainable precision selects the highest one
        objective = np.where(precisions >= min(float(minimum), precisions.max()), recalls, -1)
    index = int(objective.argmax())
    if index == len(scores) - 1:
        return 0.0
    return float(max(scores[index : index + 2].mean(), np.nextafter(scores[index + 1], 1)))


def describe_threshold(name: str, setting: float | str, metrics: Mapping[str, Any], threshold: float) -> str:
    """Return a line about the `threshold` that `setting` gave the class or label `name`, with its `metrics`."""
    subject = f"Threshold {format_number(threshold)} for '{name}'"
    if not metrics["samples"]:
        return f"{subject}: it has no validation samples"
    precision, recall = metrics["precision"] or 0, metrics["recall"] or 0
    origin = f", selected by {setting}" if isinstance(setting, str) else ""
    metric, _, minimum = str(setting).partition("=")
    if metric == "precision" and precision < float(minimum) - 1e-9:
        origin = f", since none reaches {setting}"
    return f"{subject}{origin}: validation precision {precision:.3f}, recall {recall:.3f}"


def require_probability(threshold: float | str) -> float:
    """Return `threshold`, or raise `InputError` if it is a rule that has not selected one, as in a checkpoint."""
    if isinstance(threshold, str):
        raise InputError(
            f"the model has no threshold yet, since {threshold} selects it for a run's saved models: use one of those, "
            "or pass --threshold 0.5"
        )
    return threshold


def list_settings(option: ThresholdOption | None) -> list[float | str]:
    """Return the probabilities and rules in `option`."""
    if option is None:
        return []
    return list(option.values()) if isinstance(option, dict) else [option]


class DecisionOptions(Options):
    """The keys under `data` that turn a classifier's probabilities into decisions."""

    threshold: ThresholdOption | None = None
    positive_class: Annotated[str, BeforeValidator(str)] | None = None

    def reject_rules(self, subject: str) -> None:
        """Raise `OptionError` if `threshold` has a rule, for which `subject` has no validation data."""
        for setting in list_settings(self.threshold):
            if isinstance(setting, str):
                raise OptionError(
                    f"threshold {setting} is selected on validation data, which {subject} lacks: "
                    "set data.threshold to a probability, such as 0.5",
                    "threshold",
                )
