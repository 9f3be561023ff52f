"""Loads the data of a job, with the preprocessing that it inherits from a checkpoint or from earlier weights."""

import math
from collections.abc import Mapping
from typing import Any

from leafsolve.base.errors import InputError, OptionError, config_path_context
from leafsolve.base.memoization import memoize
from leafsolve.config.options import remove_keys
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.transforms.base import UnknownClassError
from leafsolve.tasks import select_task
from leafsolve.tasks.selection import complete_options
from leafsolve.training.config import Config
from leafsolve.training.finetuning import InitialWeights, get_pretrained_preprocessing

# The options that select samples, and do not affect the preprocessing.
SAMPLING_OPTIONS = ("train", "dataset", "val", "folds", "fold", "batch_size", "shuffle", "augment")
MAX_BATCH_SIZE = 2**24
MAX_BATCH_VALUES = 2**32
MAX_CACHED_SPLITS = 4  # shared by the runs of a sweep


def get_inherited_preprocessing(
    config: Config, initial_weights: InitialWeights | None, checkpoint: Mapping[str, Any] | None
) -> InheritedPreprocessing:
    """Return the preprocessing of `checkpoint` if the data options are unchanged, else that of the initial weights."""
    if checkpoint and checkpoint["preprocessing"]:
        saved_options = remove_keys(checkpoint["config"]["data"], SAMPLING_OPTIONS)
        if saved_options == remove_keys(config.to_config()["data"], SAMPLING_OPTIONS):
            preprocessing = Preprocessing.from_config(checkpoint["preprocessing"])
            return InheritedPreprocessing(preprocessing, preprocessing, is_resumed=True)
    if not initial_weights:
        inherited = get_pretrained_preprocessing(config.net)
        if config.train.refit and not inherited.inputs:
            raise OptionError("refit does not apply without weights or a Pretrained layer", "train", "refit")
        return inherited._replace(inputs=None) if config.train.refit else inherited
    with config_path_context("train"):
        return initial_weights.get_preprocessing(config.net)


def get_data_key(config: Config, inherited: InheritedPreprocessing) -> tuple[Any, ...]:
    """Return everything that the loaded data depends on, as a memoization key."""
    options = config.data
    settings = remove_keys(options.to_config(), ("batch_size", "shuffle"))
    return options.train, options.val, settings, config.seed, select_task(options, config.net), inherited


def load_job_data(config: Config, inherited: InheritedPreprocessing) -> TrainingData:
    """Load and split the data of `config`, and fit the preprocessing that is not `inherited`."""
    task = select_task(config.data, config.net)
    with config_path_context("data", subject="data"):
        try:
            data = memoize(
                "data",
                get_data_key(config, inherited),
                lambda: task.load_data(complete_options(config.data, task), config.seed, inherited),
                MAX_CACHED_SPLITS,
            )
        except UnknownClassError as error:
            hint = ". For other classes, start a run that lists the last layer under train.reinit"
            raise InputError(f"{error}{hint if inherited.outputs else ''}") from None
        _validate_batch_size(data, config.data.batch_size)
    return data


def _validate_batch_size(data: TrainingData, batch_size: int) -> None:
    first_shape = next(iter(data.train.get_batch_shapes(batch_size).values()), ())
    if batch_size > MAX_BATCH_SIZE or math.prod(first_shape) > MAX_BATCH_VALUES:
        raise OptionError(
            f"a batch may hold at most {MAX_BATCH_SIZE:,} samples and {MAX_BATCH_VALUES:,} values, "
            f"but batch_size {batch_size:,} gives the shape {first_shape}",
            "batch_size",
        )
