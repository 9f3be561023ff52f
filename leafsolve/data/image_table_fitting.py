"""Fits the transforms of a training table that lists image files: its targets as a table's, its inputs as images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.array_fitting import (
    BYTE_SCALE,
    TrainingSamples,
    decode_training_images,
    fit_array_inputs,
    fit_image_decoding,
)
from leafsolve.data.column_formats import get_exact_names, get_input_names, infer_formats, require_columns
from leafsolve.data.fitting import (
    create_fitting_reader,
    encode_targets,
    get_parse_options,
    inherit_targets,
    open_training_table,
)
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.splits.keys import ArrayKeys, TableKeys
from leafsolve.data.splits.splitter import split_samples
from leafsolve.data.tables.options import normalize_column_name
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.image_tables import ImageListing
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.targets import TargetPolicy


class _ImageTableKeys(ArrayKeys):
    """Duplicates are found by the pixels of `images`, and groups and times are columns of `table_keys`."""

    def __init__(self, images: Dataset, options: DataOptions, table_keys: TableKeys) -> None:
        super().__init__(images.select_arrays(["data"]), options)
        self._table_keys = table_keys

    def read_groups(self, name: str) -> Array:
        return self._table_keys.read_groups(name)

    def read_times(self, options: DataOptions) -> Array:
        return self._table_keys.read_times(options)


def list_unused_columns(table: Table, options: DataOptions) -> list[str]:
    """Return the columns of an image table that no option names. An empty column without a header is none."""
    used_keys = set(map(normalize_column_name, filter(None, (options.image, options.group, *(options.time or ())))))
    return [
        name
        for name in get_input_names(table, options)
        if normalize_column_name(name) not in used_keys
        and (table.header[table.get_column_index(name)] or table[name].as_text.raw_texts)
    ]


def load_image_table(
    options: DataOptions, root: Path, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing
) -> TrainingData:
    """Load the images under `root` that `options.train` lists. The other arguments are those of `load_table`."""
    table, column = _open_image_table(options, task)
    inherited_targets = inherit_targets(table, options, task, inherited.outputs)
    new_names = [] if inherited_targets else get_exact_names(table, options.target or ())
    formats = infer_formats(table, options, task.choose_target_type, new_names)
    reader = create_fitting_reader(table, options, formats)
    targets, labels, rows = encode_targets(reader, options, task, formats, inherited_targets)

    previous = inherited.inputs if inherited.inputs and inherited.inputs.array_input else None
    decoding: ImageDecoding | None = None

    def decode_images(files: list[str]) -> Dataset:
        nonlocal decoding
        decoding = fit_image_decoding(options, files, previous)
        return decode_training_images(decoding, table.source, files, None, fitting=not previous)

    parse_options = get_parse_options(table, options)
    listing = ImageListing(column=column, parse_options=parse_options, separator=table.detected_options.separator)
    images = listing.read_images(table, Dataset({}, indices=rows), root, decode_images)
    keys = _ImageTableKeys(images, options, TableKeys(table, [], rows))
    split = split_samples(keys, targets.get_strata(labels, rows), options, seed, inherited.records)
    if not inherited_targets:
        targets.columns = task.fit_target_columns(targets.columns, labels[rows[split.train]])

    previous_input = previous.array_input if previous else None
    inputs = fit_array_inputs(TrainingSamples(images, BYTE_SCALE, decoding), options, previous_input)
    inputs.listing = listing
    encoded = {name: np.asarray(array[rows]) for name, array in listing.encode_targets(table, targets).arrays.items()}
    dataset = inputs.apply(replace(images, arrays={**images.arrays, **encoded}))
    train, val = replace(dataset, indices=split.train), replace(dataset, indices=split.val)
    return TrainingData(train, val or None, Preprocessing(inputs=inputs, targets=targets, records=[split.record]))


def _open_image_table(options: DataOptions, task: TargetPolicy) -> tuple[Table, str]:
    """Return the training table and its column of paths, and report the columns that are not used."""
    if task.has_masks:
        raise OptionError("a table of images has no masks: use a directory of images and masks", "image")
    table = open_training_table(options, task)
    require_columns(table, [options.image or ""], "image")
    (column,) = get_exact_names(table, [options.image or ""])
    if column in get_exact_names(table, [*(options.target or ()), *(options.drop or ())]):
        raise OptionError(f"'{column}' holds the image paths, so target and drop should not list it", "image")
    if unused_names := list_unused_columns(table, options):
        warn(
            f"{table.source}: left out {format_list(unused_names, 30)}, since the net takes only the images: "
            "to confirm that, list them under data.drop"
        )
    return table, column
