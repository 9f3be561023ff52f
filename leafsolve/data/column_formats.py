"""Finds the role and the format of each column of a training table, from the options and the cells."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import track_progress, truncate_lines
from leafsolve.data.list_fitting import resolve_list_target
from leafsolve.data.options import DataOptions
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.counters import reject_informative_counter
from leafsolve.data.tables.decimal_separators import infer_decimal_separators
from leafsolve.data.tables.inference import (
    infer_category_format,
    infer_column_type,
    infer_label_format,
    infer_number_format,
)
from leafsolve.data.tables.options import (
    ColumnFormat,
    ColumnType,
    normalize_column_name,
)
from leafsolve.data.tables.table import Table

MAX_REPORTED_ERRORS = 8
UNUSED_TYPES = {"date": "dates", "identifier": "an identifier", "text": "free text", "empty": "empty"}

TargetTypeChooser = Callable[[Callable[[], ColumnType]], ColumnType]  # see `TargetPolicy.choose_target_type`


def get_declared_formats(options: DataOptions) -> dict[str, ColumnFormat]:
    """Return the format that `options` declare for each column that they name, by normalized name."""
    names = (*(options.target or ()), *(options.drop or ()))
    formats = {normalize_column_name(name): ColumnFormat() for name in names}
    for name, declared in (options.columns or {}).items():
        key = normalize_column_name(name)
        formats[key] = formats.get(key, declared).copy_with(**declared.to_config())
    for key in map(normalize_column_name, options.categorical or ()):
        formats[key] = formats.get(key, ColumnFormat()).copy_with(type="category")
    for key in map(normalize_column_name, options.text or ()):
        formats[key] = ColumnFormat(type="text")
    if options.image:
        formats[normalize_column_name(options.image)] = ColumnFormat(type="identifier")
    return formats


def get_input_names(table: Table, options: DataOptions) -> list[str]:
    """Return the names of the columns that are no target, weight or untyped `group`, and are not dropped."""
    excluded_keys = set(map(normalize_column_name, (*(options.target or ()), *(options.drop or ()))))
    if options.sample_weight:
        excluded_keys.add(normalize_column_name(options.sample_weight))
    group_key = normalize_column_name(options.group or "")
    if options.group and not get_declared_formats(options).get(group_key, ColumnFormat()).type:
        excluded_keys.add(group_key)
    return [name for name in table.names if normalize_column_name(name) not in excluded_keys]


def get_exact_names(table: Table, names: Sequence[str]) -> list[str]:
    """Return the column names `names` as `table` spells them."""
    return [table.names[table.get_column_index(name)] for name in names]


def infer_formats(
    table: Table, options: DataOptions, choose_target_type: TargetTypeChooser, names: Sequence[str]
) -> dict[str, ColumnFormat]:
    """Return the complete format of each of the columns `names`. All ambiguous columns are reported in one error."""
    declared_formats = get_declared_formats(options)
    formats, errors = {}, []
    for name in track_progress(names, "Studying columns", len(names)):
        declared = declared_formats.get(normalize_column_name(name)) or ColumnFormat()
        try:
            formats[name] = _infer_format(table, options, choose_target_type, name, declared)
        except InputError as error:
            errors.append(str(error))
    raise_column_errors(errors)
    numeric_formats = {name: formats[name] for name in formats if formats[name].type == "number"}
    return formats | infer_decimal_separators(table, numeric_formats)


def reject_ambiguous_identifiers(table: Table, options: DataOptions, formats: Mapping[str, ColumnFormat]) -> None:
    """Raise if an inferred identifier among `formats` may be an input. Beside dates, a counter only repeats them."""
    if any(column_format.type == "date" for column_format in formats.values()):
        return
    declared_keys = {key for key, declared in get_declared_formats(options).items() if declared.type}
    for name, column_format in formats.items():
        if column_format.type == "identifier" and normalize_column_name(name) not in declared_keys:
            reject_informative_counter(table, name, options.target or ())


def infer_numeric_columns(table: Table, options: DataOptions, names: Sequence[str]) -> list[Column]:
    """Return the columns `names`, to be parsed as numbers whatever their cells suggest."""
    formats = infer_formats(table, options.model_copy(update={"target": names}), lambda _: "number", names)
    return [create_column(name, formats[name]) for name in names]


def infer_weight_formats(table: Table, options: DataOptions) -> dict[str, ColumnFormat]:
    """Return the format of the column `options.sample_weight` by name, or an empty dict if the option is not set."""
    if not options.sample_weight:
        return {}
    require_columns(table, [options.sample_weight], "sample_weight")
    names = get_exact_names(table, [options.sample_weight])
    formats = infer_formats(table, options.model_copy(update={"target": names}), lambda _: "number", names)
    if formats[names[0]].type != "number":
        raise OptionError(f"{table.source}: '{names[0]}' holds lists, but a sample has one weight", "sample_weight")
    return formats


def _infer_format(
    table: Table, options: DataOptions, choose_target_type: TargetTypeChooser, name: str, declared: ColumnFormat
) -> ColumnFormat:
    is_target = normalize_column_name(name) in map(normalize_column_name, options.target or ())
    if is_target:
        infer_type = partial(infer_column_type, table, name, declared, is_target=True)
        column_type = choose_target_type(lambda: declared.type or infer_type())
        column_type = resolve_list_target(table, name, declared.type, column_type)
    else:
        with_markers = declared.copy_with(gaps=declared.get_missing_markers(options))
        column_type = declared.type or infer_column_type(table, name, with_markers)
    inferred = declared
    if column_type == "number":
        inferred = infer_number_format(table, name, declared.copy_with(decimal=declared.decimal or options.decimal))
    elif column_type == "category":
        inferred = infer_category_format(table, name, declared, is_target, options.gaps or ())
    elif column_type == "labels":
        inferred = infer_label_format(table, name, declared)
    return inferred.copy_with(type=column_type)


def raise_column_errors(errors: list[str]) -> None:
    if errors:
        raise InputError("\n".join(truncate_lines(errors, MAX_REPORTED_ERRORS)))


def require_columns(table: Table, names: Sequence[str], option: str) -> None:
    """Raise an `OptionError` for `option` if `table` lacks one of the columns `names`."""
    try:
        get_exact_names(table, names)
    except InputError as error:
        raise OptionError(str(error), option) from None


def create_column(name: str, column_format: ColumnFormat) -> Column:
    return Column(name=name, **column_format.to_config())
