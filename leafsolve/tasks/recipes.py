"""The net and training settings that `init` writes into a config."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array

SMALL_DATASET_SIZE = 2000  # samples


class CommentedValue(NamedTuple):
    """A config value, and the comment at the end of its line."""

    value: Any
    comment: str = ""


RETRAIN = CommentedValue(True, "then train again with the validation samples, for the best number of epochs")


@dataclass
class Recipe:
    """A net, and the settings to train it with AdamW."""

    net: list[CommentedValue]
    batch_size: int
    epochs: int
    base_lr: float
    weight_decay: float
    warmup: int = 0
    lr_policy: str = "cosine"
    train: dict[str, CommentedValue] = field(default_factory=dict)  # further keys of the `train` section
    data: dict[str, Any] = field(default_factory=dict)  # defaults for keys of the `data` section


def make_layer(type_name: str, comment: str = "", **options: Any) -> CommentedValue:
    """Return the config of a layer."""
    return CommentedValue({"type": type_name, **options}, comment)


def choose_batch_size(sample_count: int) -> int:
    """Return a batch size that leaves a small dataset enough iterations per epoch."""
    return 64 if sample_count > SMALL_DATASET_SIZE else 32 if sample_count > 500 else 16


def count_epochs(iterations: int, batch_size: int, sample_count: int, min_epochs: int, max_epochs: int = 100) -> int:
    """Return the number of epochs that gives at least `iterations` iterations, clipped to the two limits."""
    return min(max(math.ceil(iterations * batch_size / sample_count), min_epochs), max_epochs)


def compute_mean_and_std(values: Array, axis: Any, scale: float = 1.0) -> tuple[Any, Any]:
    """Return the mean of `values` over `axis`, and the standard deviation of `values` · `scale`, rounded for a config.

    A constant gets the standard deviation 1. The mean is exact to six digits of the standard deviation.
    """
    mean = values.mean(axis=axis, dtype=float)
    std = np.where(np.ptp(values.astype(float), axis=axis) > 0, values.std(axis=axis, dtype=float), 1 / scale)
    extra_digits = np.log10(np.maximum(np.abs(mean) / std, 1)).astype(int)
    round_to_digits = np.vectorize(lambda value, digits: float(f"{value:.{digits}g}"))
    return round_to_digits(mean, 6 + extra_digits).tolist(), round_to_digits(std * scale, 6).tolist()
