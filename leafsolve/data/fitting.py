"""Opens a training table, splits it, and fits its transforms to the training rows or inherits them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from leafsolve.base.arrays import Array, spill_array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_count, format_list, warn
from leafsolve.data.column_fitting import (
    fit_classes,
    fit_inputs,
    list_used_names,
)
from leafsolve.data.column_formats import (
    UNUSED_TYPES,
    create_column,
    get_declared_formats,
    get_exact_names,
    get_input_names,
    infer_formats,
    infer_weight_formats,
    reject_ambiguous_identifiers,
    require_columns,
)
from leafsolve.data.list_fitting import expand_list_column
from leafsolve.data.options import TEXT_OPTIONS, DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.sequences.pairs import find_pair_names
from leafsolve.data.sequences.text import fit_text_encoder
from leafsolve.data.splits.keys import TableKeys
from leafsolve.data.splits.splitter import split_samples
from leafsolve.data.tables.columns import Column, ColumnReader, group_by_name
from leafsolve.data.tables.options import (
    DATE_OPTIONS,
    ColumnFormat,
    ParseOptions,
    normalize_column_name,
)
from leafsolve.data.tables.reading import choose_target_names, open_table
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import SoftLabelPolicy, TableTargets, TargetPolicy


def open_training_table(options: DataOptions, task: TargetPolicy, inherited_columns: Sequence[Column] = ()) -> Table:
    """Open `options.train`, and check that it has the columns that `options` name."""
    if isinstance(options.train, tuple):
        options.target = options.target or choose_target_names(*options.train)
    expected = {normalize_column_name(column.name): column for column in inherited_columns}
    formats = expected | get_declared_formats(options)
    if any(column.is_verbatim for column in inherited_columns):
        formats |= {key: formats[key].copy_with(exact=True) for key in formats if formats[key].type == "text"}
    if task.has_discrete_targets:
        for key in map(normalize_column_name, options.target or ()):
            formats[key] = formats[key].copy_with(type="category")
    table = open_table(options.train, options, formats, options.target or ())
    if not options.target:
        raise OptionError(f"a table needs 'target': the column to predict, out of {format_list(table.names, 50)}")
    used_names = [name for name, declared in (options.columns or {}).items() if declared.type not in UNUSED_TYPES]
    for option in ("target", "drop", "categorical", "columns", "text"):
        require_columns(table, used_names if option == "columns" else getattr(options, option) or (), option)
    require_columns(table, [options.group] if options.group else (), "group")
    require_columns(table, [options.sample_weight] if options.sample_weight else (), "sample_weight")
    require_columns(table, (options.split and options.time) or (), "time")
    return table


def get_parse_options(table: Table, options: DataOptions) -> ParseOptions:
    """Return the options for parsing later files: the user's, and those detected in the training `table`."""
    detected = table.detected_options
    has_assigned_names = detected.header is False or isinstance(options.header, list)
    return ParseOptions(
        encoding=options.encoding or detected.encoding,
        separator=options.separator,
        quoting=options.quoting,
        nested_as_text=options.nested_as_text,
        header=table.names if has_assigned_names else None,
        gaps=options.gaps,
        **{name: getattr(options, name) for name in DATE_OPTIONS},
    )


def load_table(options: DataOptions, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing) -> TrainingData:
    """Open the table `options.train`, split it, and fit its transforms.

    Args:
        options: The `data` section of the config.
        seed: The seed of the split.
        task: Decides how the targets are encoded.
        inherited: The transforms of the initial weights, which are kept where they fit the table.
    """
    previous_inputs = inherited.inputs.table_input if inherited.inputs else None
    if previous_inputs and isinstance(options.train, str | Path):
        unset_names = [name for name in ("quoting", "nested_as_text") if getattr(options, name) is None]
        options = options.model_copy(
            update={name: getattr(previous_inputs.parse_options, name) for name in unset_names}
        )
    table = open_training_table(options, task, previous_inputs.columns if previous_inputs else ())
    if inherited.inputs and inherited.inputs.has_imported_text_input and options.text is None:
        options = options.model_copy(update={"text": find_pair_names(get_input_names(table, options)) or None})
    if inherited.inputs and previous_inputs and _provides_only_tokenizer(inherited.inputs, table, options):
        previous_inputs = None
    target_names = get_exact_names(table, options.target or ())
    inherited_targets = inherit_targets(table, options, task, inherited.outputs)
    if previous_inputs:
        _validate_inherited_inputs(table, options, previous_inputs.columns)
        columns = _apply_number_notation(previous_inputs.columns, options)
        previous_inputs = previous_inputs.model_copy(update={"columns": columns})

    input_names = [] if previous_inputs else get_input_names(table, options)
    new_names = input_names + ([] if inherited_targets else target_names)
    formats = infer_formats(table, options, task.choose_target_type, new_names)
    reject_ambiguous_identifiers(table, options, formats)
    reader = create_fitting_reader(table, options, formats)
    targets, labels, rows = encode_targets(reader, options, task, formats, inherited_targets)
    input_formats = {name: formats[name] for name in input_names}
    keys = TableKeys(table, list_used_names(options, input_formats, previous_inputs), rows)
    classes = targets.get_strata(labels, rows)
    train_rows, val_rows, record = split_samples(keys, classes, options, seed, inherited.records)
    del keys, classes  # frees memory for the encoding
    train_rows, val_rows = spill_array(rows[train_rows]), rows[val_rows]
    if not inherited_targets:
        targets.columns = task.fit_target_columns(targets.columns, labels[train_rows])

    if previous_inputs:
        inputs = previous_inputs.model_copy(update={"text": None})
    else:
        inputs = fit_inputs(reader, options, input_formats, _create_used_columns(formats), train_rows)
    inputs.parse_options = get_parse_options(table, options)
    inputs.separator = table.detected_options.separator
    if inputs.text_columns:
        _fit_text_inputs(inputs, table, train_rows, options, inherited.inputs)
    else:
        options.reject_options("a table with no text to read", *TEXT_OPTIONS)

    dataset = inputs.encode(table, targets, labelled=True)
    train, val = replace(dataset, indices=train_rows), replace(dataset, indices=val_rows)
    return TrainingData(train, val or None, Preprocessing(inputs=inputs, targets=targets, records=[record]))


def inherit_targets(
    table: Table, options: DataOptions, task: TargetPolicy, previous: Preprocessing | None
) -> list[Column]:
    """Return the target columns that follow from `previous`, or an empty list if they are fitted to `table`."""
    names = get_exact_names(table, options.target or ())
    task.validate_target_names(names)
    previous_targets = previous.targets.get_columns() if previous else []
    columns = task.inherit_target_columns(previous_targets, names) if previous_targets else []
    return _apply_number_notation(columns, options)


def _create_used_columns(formats: Mapping[str, ColumnFormat]) -> dict[str, Column]:
    return {name: create_column(name, formats[name]) for name in formats if formats[name].type not in UNUSED_TYPES}


def create_fitting_reader(table: Table, options: DataOptions, formats: Mapping[str, ColumnFormat]) -> ColumnReader:
    """Return a reader of the columns of `formats`, before they are fitted."""
    columns = list(_create_used_columns(formats).values())
    return ColumnReader(table, columns, ParseOptions(gaps=options.gaps), fitting=True)


def encode_targets(
    reader: ColumnReader,
    options: DataOptions,
    task: TargetPolicy,
    formats: Mapping[str, ColumnFormat],
    inherited_columns: list[Column],
) -> tuple[TableTargets, Array, Array]:
    """Return the target transform, the labels of all rows, and the rows that have a target.

    Without `inherited_columns`, the targets are read by their `formats`, and are not standardized yet.
    """
    table, columns = reader.table, inherited_columns
    weight = next(starmap(create_column, infer_weight_formats(table, options).items()), None)
    if inherited_columns:
        reader = ColumnReader(table, inherited_columns, get_parse_options(table, options))
    else:
        unfitted = (create_column(name, formats[name]) for name in get_exact_names(table, options.target or ()))
        elements = (element for column in unfitted for element in expand_list_column(reader, column, is_target=True))
        columns = [fit_classes(reader, column, task) for column in elements]
    are_probabilities = isinstance(task, SoftLabelPolicy) or None
    targets = TableTargets(columns=columns, are_probabilities=are_probabilities, sample_weight=weight)
    labels, rows = targets.encode(reader)
    _report_unlabelled_rows(table, len(rows))
    return targets, labels, rows


def _apply_number_notation(columns: Sequence[Column], options: DataOptions) -> list[Column]:
    """Return the inherited `columns`, with the decimal separators and markers that `options` declare for numbers."""
    formats, updated_columns = get_declared_formats(options), []
    for column in columns:
        declared = formats.get(normalize_column_name(column.name), ColumnFormat())
        notation = {"decimal": declared.decimal or options.decimal or column.decimal} | {
            key: list(dict.fromkeys([*(getattr(column, key) or ()), *markers]))
            for key in ("gaps", "zeros")
            if (markers := getattr(declared, key))
        }
        updated_columns.append(column.copy_with(**notation) if column.type == "number" else column)
    return updated_columns


def _report_unlabelled_rows(table: Table, labelled_count: int) -> None:
    if not labelled_count:
        raise InputError(f"{table.source}: no row has a target")
    if labelled_count < table.row_count:
        warn(f"{table.source}: left out {format_count(table.row_count - labelled_count, 'row')} without a target")


def _provides_only_tokenizer(previous: Preprocessing, table: Table, options: DataOptions) -> bool:
    """Return whether `previous` reads only text, and should take it from other columns than it was trained on."""
    columns = previous.inputs.get_columns()
    has_columns = all(table.has_column(column.name) for column in columns)
    keeps_columns = has_columns and (not previous.has_imported_text_input or options.text is None)
    return all(column.type == "text" for column in columns) and not keeps_columns


def _fit_text_inputs(
    inputs: TableInput, table: Table, train_rows: Array, options: DataOptions, previous: Preprocessing | None
) -> None:
    """Give `inputs` the encoder of `previous`, or else a new one. An imported model's length is fitted to the texts."""
    previous_inputs = previous.table_input if previous else None
    if not (previous and previous_inputs and (encoder := previous_inputs.text)):
        texts = inputs.read_texts(table)
        train_texts = [texts[row] for row in train_rows]
        inputs.text = fit_text_encoder(train_texts, options.tokens, options.vocabulary, options.length)
        return
    is_imported = previous.has_imported_text_input
    if encoder.verbatim:
        inputs.columns = [
            column.copy_with(exact=True) if column.type == "text" else column for column in inputs.columns
        ]
        is_pair = len(inputs.text_columns) == 2 and (is_imported or previous_inputs.pairs)
        inputs.pairs = "required" if is_pair else None
        if is_pair and options.text and _provides_only_tokenizer(previous, table, options):
            columns = {column.name: column for column in inputs.text_columns}
            inputs.columns = [*inputs.feature_columns, *map(columns.__getitem__, get_exact_names(table, options.text))]
    length = encoder.length
    if is_imported:
        samples = inputs.read_texts_or_pairs(table)
        length = min(length, encoder.estimate_length([samples[row] for row in train_rows]))
    inputs.text = encoder.model_copy(update={"length": options.length or length})


def _validate_inherited_inputs(table: Table, options: DataOptions, columns: Sequence[Column]) -> None:
    """Raise if `table` lacks one of the input `columns`, and warn if it has others."""
    unused_names = {normalize_column_name(name): name for name in get_input_names(table, options)}
    for name in group_by_name(columns):
        if not unused_names.pop(normalize_column_name(name), None):
            raise InputError(
                f"{table.source}: has no input '{name}', which the weights were trained with. To learn from "
                "other columns, start a run that lists the first layer under train.reinit"
            )
    if unused_names:
        warn(f"{table.source}: left out {format_list(list(unused_names.values()))}, as when the weights were trained")
