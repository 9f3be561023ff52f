"""Loads the training and validation sets that the `data` section of a config describes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, Dataset
from leafsolve.base.errors import OptionError
from leafsolve.base.files import compute_fingerprints
from leafsolve.base.terminal import format_count, warn
from leafsolve.data.inheritance import validate_inherited_options
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.sample_weights import require_positive_weight
from leafsolve.data.sources import Source, open_source, open_training_source
from leafsolve.data.splits.keys import ArrayKeys, SampleKeys, TableKeys
from leafsolve.data.splits.records import SampleRecord, deduplicate_records
from leafsolve.data.splits.splitter import create_no_unseen_samples_error, find_recorded_samples
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.transforms.targets import TargetPolicy


def load_samples(
    options: DataOptions, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing
) -> TrainingData:
    """Open the training source, and load it. The arguments are those of `Source.load_training_data`."""
    source = open_training_source(options)
    source.validate_options(options)
    if not options.split:
        options.reject_options("data without task: forecast or split: latest", "time")
    return source.load_training_data(options, seed, task, inherited)


def complete_training_data(data: TrainingData, options: DataOptions, inherited: InheritedPreprocessing) -> TrainingData:
    """Return `data` with the validation source of `options`, if any, and with the fingerprints of the files."""
    if options.has_validation_source and not data.val:
        source = open_source(options.val, (options.image_root or [""])[-1])
        data = replace(data, val=_load_unseen_samples(source, data.preprocessing, options, inherited.records))
    if (options.validation_fraction or options.val is None) and not data.val:
        raise OptionError(f"{data.train.source} has too few samples to hold any out: set val to 0", "val")
    if options.sample_weight:
        _validate_weights(data, options, options.sample_weight)
    sources = list(filter(None, (inherited.inputs, inherited.outputs)))
    if sources and not inherited.is_resumed:
        validate_inherited_options(options, data.preprocessing)
    fingerprints = {fingerprint for previous in sources for fingerprint in previous.fingerprints}
    for path in (options.train, options.val, options.mean):
        if isinstance(path, str | os.PathLike):
            fingerprints.update(compute_fingerprints(path))
    data.preprocessing.fingerprints = sorted(fingerprints)
    own_records = data.preprocessing.records or []
    if own_records and options.validation_fraction and not inherited.records:
        _warn_of_unrecorded_weights(options, inherited)
    data.preprocessing.records = deduplicate_records([*inherited.records, *own_records]) or None
    return data


def _validate_weights(data: TrainingData, options: DataOptions, name: str) -> None:
    """Raise unless each set of `data` has the weights `name`, not all 0. A task may load data without them."""
    for dataset, subject in ((data.train, "training sample"), (data.val, "validation sample")):
        if dataset:
            if SAMPLE_WEIGHT_NAME not in dataset.arrays:
                options.reject_options("data that is loaded for this task", "sample_weight")
            require_positive_weight(dataset, name, subject)


def _load_unseen_samples(
    source: Source, preprocessing: Preprocessing, options: DataOptions, records: Sequence[SampleRecord]
) -> Dataset:
    """Load the validation `source`, without the samples that the inherited `records` were trained on."""
    dataset = preprocessing.load_dataset(source, labelled=True)
    if not any(record.is_inherited for record in records):
        return dataset
    keys: SampleKeys
    if inputs := preprocessing.table_input:
        table = source.read_table(
            TableRequest(inputs.parse_options, inputs.columns, preprocessing.targets.get_columns())
        )
        keys = TableKeys(table, [column.name for column in inputs.columns])
    elif preprocessing.array_input:
        keys = ArrayKeys(dataset, options)
    else:
        return dataset
    return select_unseen_samples(dataset, keys, records)


def select_unseen_samples(dataset: Dataset, keys: SampleKeys, records: Sequence[SampleRecord]) -> Dataset:
    """Return the validation `dataset` without the samples whose `keys` the inherited `records` were trained on."""
    indices = dataset.get_source_indices(np.arange(len(dataset)))
    unseen_indices = indices[~find_recorded_samples(keys, records)[0][indices]]
    if not len(unseen_indices):
        raise create_no_unseen_samples_error(dataset.source)
    if trained_count := len(indices) - len(unseen_indices):
        warn(f"{dataset.source}: left out {format_count(trained_count, 'sample')} that the weights were trained on")
    return replace(dataset, indices=unseen_indices)


def _warn_of_unrecorded_weights(options: DataOptions, inherited: InheritedPreprocessing) -> None:
    """Warn if the initial weights were trained on `options.train`, but predate the records of samples."""
    previous = inherited.inputs or inherited.outputs
    if not previous or inherited.is_resumed or not isinstance(options.train, str | os.PathLike):
        return
    if set(compute_fingerprints(options.train)) & set(previous.fingerprints):
        warn(
            f"{options.train}: the initial weights were trained on it by an earlier release, which did not record the "
            "samples: keep that run's file, seed and val, or set data.val to a file of other samples"
        )
