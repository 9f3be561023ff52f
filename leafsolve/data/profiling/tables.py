"""Profiles a table."""

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from leafsolve.base.arrays import is_distribution
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.data.array_fitting import BYTE_SCALE
from leafsolve.data.column_formats import (
    get_declared_formats,
    get_exact_names,
    get_input_names,
    infer_formats,
    infer_numeric_columns,
    infer_weight_formats,
    reject_ambiguous_identifiers,
)
from leafsolve.data.image_table_fitting import list_unused_columns
from leafsolve.data.options import DataOptions
from leafsolve.data.profiling.base import (
    MAX_INFERRED_CLASS_COUNT,
    DatasetProfile,
    ProfiledTask,
    Profiler,
    Section,
    select_example_indices,
)
from leafsolve.data.profiling.image_columns import find_image_column
from leafsolve.data.profiling.images import describe_image_shape
from leafsolve.data.profiling.validation import SplitChoice, choose_split
from leafsolve.data.sequences.pairs import find_pair_names
from leafsolve.data.tables.categories import BOOLEAN_WORDS
from leafsolve.data.tables.cell_parsing import may_be_missing_marker
from leafsolve.data.tables.chat_columns import has_chat_columns
from leafsolve.data.tables.columns import ColumnReader
from leafsolve.data.tables.inference import infer_column_type
from leafsolve.data.tables.list_parsing import read_vectors
from leafsolve.data.tables.lists import infer_list_column_type
from leafsolve.data.tables.options import (
    IDENTIFIER_NAME_PATTERN,
    ColumnFormat,
    format_set_argument,
    normalize_column_name,
)
from leafsolve.data.tables.reading import open_table
from leafsolve.data.tables.table import Table

DEFAULT_TARGET_NAMES = ("target", "label", "class", "y")
COLUMN_LIST_OPTIONS = ("target", "drop", "categorical", "text", "series", "covariates")
FEATURE_TYPES = ("number", "category", "vector", "labels")
MAX_LISTED_COLUMNS = 200  # for a wider table, the config omits numbers and categories without format options
MIN_PROSE_WORDS = (
    6  # the mean length of a text that is used with several other columns; names and addresses are shorter
)
MIN_PHRASE_WORDS = 3  # the mean length of a category that a pretrained text model reads as text


class TableProfiler(Profiler):
    """Infers the task from the target columns, and records the format of every column."""

    _table: Table | None = None
    _has_recorded_columns = False

    def _read_table(self, has_discrete_targets: bool = False) -> Table:
        self._table = self._table or _open_with_targets(self.get_options(), has_discrete_targets)
        return self._table

    def open_table(self, has_discrete_targets: bool = False) -> Table:
        table = self._read_table(has_discrete_targets)
        if not self._has_recorded_columns:
            self._record_columns(table, self.get_options())
            self._has_recorded_columns = True
        return table

    def _record_columns(self, table: Table, options: DataOptions) -> None:
        """Add the target, the column names as `table` spells them, and the detected parse options to `section`."""
        default_target = [name for name in DEFAULT_TARGET_NAMES if table.has_column(name)][:1]
        section = {"train": options.train, "target": default_target} | self.section
        if not section["target"]:
            has_no_header = table.detected_options.header is False
            hint = table.missing_header_hint if has_no_header else format_list(table.names, 100)
            if isinstance(options.train, Path) and options.train.suffix.lower() in (".txt", ".md"):
                hint += ". If it is running text, pass --task language"
            raise InputError(f"{table.source}: specify the column to predict with --target: {hint}")
        for key in section.keys() & set(COLUMN_LIST_OPTIONS):
            arguments = getattr(options, key) or section[key]
            names = [name for text in arguments for name in ([text] if table.has_column(text) else text.split(","))]
            section[key] = get_exact_names(table, names)
        detected = table.detected_options.to_config()
        self.section = section | {key: detected[key] for key in detected if key not in ("separator", *section)}

    def infer_task_name(self) -> str:
        names = set(map(normalize_column_name, self._read_table().names))
        if has_chat_columns(names) and not self.section.get("target") and names.isdisjoint(DEFAULT_TARGET_NAMES):
            return "chat"
        table = self.open_table()
        options = self.get_options()
        name, *other_names = options.target or []
        declared = get_declared_formats(options)[normalize_column_name(name)]
        declared = declared.copy_with(gaps=declared.get_missing_markers(options))
        column_type = declared.type or infer_column_type(table, name, declared, is_target=True)
        if column_type == "date":
            argument = format_set_argument("columns", name, value="category")
            raise InputError(
                f"{table.source}: '{name}' contains dates: predict a number of days, or for classes pass {argument}"
            )
        if column_type == "labels":
            return "multilabel"
        if other_names and _has_soft_labels(table, options):
            return "classes"
        if other_names or column_type == "vector":
            return "multilabel" if all(_is_boolean(table, target) for target in (name, *other_names)) else "values"
        if column_type != "number":
            return "classes"
        return "classes" if not declared.type and _has_few_integers(table, name, declared) else "values"

    def create_profile(self, task: ProfiledTask) -> DatasetProfile:
        if task.has_masks:
            raise InputError(f"{self.source.name}: masks need images or arrays, got {self.source.description}")
        table = self.open_table(task.has_discrete_targets)
        if self._choose_image_column(table):
            return self._profile_images(table, task)
        options = self.get_unsplit_options(train=table)
        if options.text is None and (pair_names := _find_undeclared_pair(table, options)):
            options.text = self.section["text"] = pair_names
        input_names = get_input_names(table, options)
        formats = infer_formats(table, options, task.choose_target_type, input_names + self.section["target"])
        if options.text is None and self.expects_text and (names := _find_model_texts(table, formats, options)):
            options.text = self.section["text"] = names
            formats |= dict.fromkeys(names, ColumnFormat(type="text"))
        reject_ambiguous_identifiers(table, options, formats)
        if choice := self._choose_split(table, {name: formats[name] for name in input_names}, task):
            self.section |= choice.keys
            options = self.get_unsplit_options(train=table)
            input_names = get_input_names(table, options)
            formats = {name: formats[name] for name in formats if name in input_names or name != options.group}
        if options.text is None and (text_names := _find_prose_columns(table, input_names, formats, options)):
            options.text = self.section["text"] = text_names
            formats |= dict.fromkeys(text_names, ColumnFormat(type="text"))
        if not options.text or any(formats[name].type in FEATURE_TYPES for name in input_names):
            options.features = self.section["features"] = options.features or "robust"
        formats |= infer_weight_formats(table, options)
        options.columns = formats

        data = task.load_data(options, seed=0)
        inputs = data.preprocessing.table_input
        assert inputs
        if inputs.text:  # training fits the tokenizer again on fewer rows, and the net's shapes must still hold
            self.section["length"] = inputs.text.length
            if options.tokens != "characters":
                self.section["vocabulary"] = inputs.text.vocabulary_size
        self.section.pop("columns", None)
        profile = DatasetProfile.from_training_data(self.section | _format_column_options(formats), data)
        return replace(profile, reasons={next(iter(choice.keys)): choice.reason} if choice else {})

    def _choose_image_column(self, table: Table) -> str | None:
        """Set `image` in `section` if a column names images, and return it. A declared type or `text` prevents that."""
        options = self.get_options()
        has_directory = isinstance(options.train, str | Path) or options.image_root
        if "image" in self.section or options.text or self.expects_text or not has_directory:
            return options.image
        declared_keys = {key for key, declared in get_declared_formats(options).items() if declared.type}
        names = [name for name in get_input_names(table, options) if normalize_column_name(name) not in declared_keys]
        if name := find_image_column(table, names, self.source.get_image_root()):
            self.section["image"] = name
        return name

    def _profile_images(self, table: Table, task: ProfiledTask) -> DatasetProfile:
        """Profile a table that lists images. Its other columns may decide the split, and are otherwise dropped."""
        options = self.get_options()
        name, dropped_names = self.section["image"], self.section.get("drop") or []
        self.section["drop"] = [*dropped_names, *list_unused_columns(table, options)]
        reasons = {"image": f"it names images; to train on the other columns instead, pass --drop {shlex.quote(name)}"}
        formats = dict.fromkeys(get_input_names(table, self.get_options()), ColumnFormat(type="text"))
        if choice := self._choose_split(table, formats, task):
            self.section |= choice.keys
            reasons[next(iter(choice.keys))] = choice.reason
        del self.section["drop"]
        unused_names = list_unused_columns(table, self.get_options(drop=dropped_names))
        if dropped_names or unused_names:
            self.section["drop"] = [*dropped_names, *unused_names]
        if unused_names:
            reasons["drop"] = "the net takes only the images"

        data = task.load_data(self.get_unsplit_options(), seed=0)
        images, labels = (data.train.arrays[key] for key in ("data", "label"))
        decoding = data.preprocessing.array_input and data.preprocessing.array_input.image
        assert decoding
        self.section |= describe_image_shape(decoding.shape, options)
        if decoding.pixel_range:
            self.section["pixel_range"] = decoding.pixel_range
        if roots := options.image_root:  # a Path is written relative to the config
            self.section["image_root"] = Path(roots[0]) if len(roots) == 1 else list(map(os.path.abspath, roots))
        examples, classes = images[select_example_indices(len(data.train))], data.preprocessing.classes or []
        scale = options.scale or BYTE_SCALE
        return DatasetProfile(
            self.section, len(data.train), examples, labels[:], classes, scale, data.preprocessing, reasons=reasons
        )

    def _choose_split(self, table: Table, formats: dict[str, ColumnFormat], task: ProfiledTask) -> SplitChoice | None:
        """Return the keys of the split, unless the user has set them, or holds no rows out."""
        options = self.get_options()
        if not (options.validation_fraction and self.section.keys().isdisjoint(("group", "split", "time"))):
            return None
        for name in self.section.get("drop") or ():  # a dropped identifier or date still relates the rows
            with suppress(InputError):
                formats[name] = ColumnFormat(type=infer_column_type(table, name, ColumnFormat()))
        target_names = self.section["target"]
        has_classes = task.has_discrete_targets and len(target_names) == 1
        return choose_split(table, formats, options, target_names[0] if has_classes else None)


def _open_with_targets(options: DataOptions, has_discrete_targets: bool) -> Table:
    """Open `options.train`. The names and types of the possible targets help to locate the table in its file."""
    formats = get_declared_formats(options)
    for argument in options.target or DEFAULT_TARGET_NAMES:
        for key in map(normalize_column_name, (argument, *argument.split(","))):
            declared = formats.get(key, ColumnFormat())
            formats[key] = declared.copy_with(type="category") if has_discrete_targets else declared
    return open_table(options.train, options, formats)


def _has_soft_labels(table: Table, options: DataOptions) -> bool:
    """Return whether the target columns are a distribution in every row that has any of them."""
    try:
        columns = infer_numeric_columns(table, options, options.target or ())
        if any(column.type != "number" for column in columns):
            return False
        reader = ColumnReader(table, columns, options, fitting=True)
        values = np.stack(list(map(reader.read_numbers, columns)), axis=1)
    except InputError:  # they are not numbers
        return False
    return bool(is_distribution(values[~np.isnan(values).all(axis=1)]).all())


def _is_boolean(table: Table, name: str) -> bool:
    if infer_list_column_type(table[name], is_target=False) == "vector":
        vectors = read_vectors(table, name, None, ())
        return bool(((vectors == 0) | (vectors == 1) | np.isnan(vectors)).all())
    values = {text.lower().removesuffix(".0") for text in table[name].as_text.texts if not may_be_missing_marker(text)}
    return values <= {"0", "1", *BOOLEAN_WORDS}


def _has_few_integers(table: Table, name: str, declared: ColumnFormat) -> bool:
    """Return whether the numeric column `name` has few enough distinct integers to be classes."""
    column = table[name]
    markers = declared.gaps or ()
    cells = list(zip(column.texts, column.parsed_numbers, strict=True))
    if not all(number or may_be_missing_marker(text) or text in markers for text, number in cells):
        return False  # so that parsing the column as numbers reports the invalid cell
    # With "." as the decimal separator, 1,000 can be a class, and 1.234 is a quantity.
    values = (number.resolve_value(".") if number and text not in markers else np.nan for text, number in cells)
    distinct = np.unique(column.to_numbers(values))
    distinct = distinct[~np.isnan(distinct)]
    return len(distinct) <= min(MAX_INFERRED_CLASS_COUNT, table.row_count / 3) and not (distinct % 1).any()


def _find_undeclared_pair(table: Table, options: DataOptions) -> list[str]:
    """Return the columns of a text pair, unless either is numeric or has a declared type. A query may repeat."""
    declared_keys = {key for key, declared in get_declared_formats(options).items() if declared.type}
    names = [name for name in get_input_names(table, options) if normalize_column_name(name) not in declared_keys]
    pair_names = find_pair_names(names)
    has_text = (table[name].texts and not all(table[name].parsed_numbers) for name in pair_names)
    return pair_names if all(has_text) else []


def _find_model_texts(table: Table, formats: dict[str, ColumnFormat], options: DataOptions) -> list[str]:
    """Return the columns for a pretrained text model: prose, repeated phrases such as queries, or the only input."""
    input_names = get_input_names(table, options)
    declared_keys = {key for key, declared in get_declared_formats(options).items() if declared.type}
    names = [
        name
        for name in input_names
        if formats[name].type in ("text", "category", "identifier")
        and normalize_column_name(name) not in declared_keys
        and not all(table[name].parsed_numbers)
    ]
    prose_names = _find_prose_columns(table, input_names, formats, options)
    phrase_names = [
        name
        for name in names
        if formats[name].type != "identifier" and _get_mean_word_count(table, name) >= MIN_PHRASE_WORDS
    ]
    if text_names := [name for name in input_names if name in prose_names or name in phrase_names]:
        return text_names
    names = [name for name in names if not IDENTIFIER_NAME_PATTERN.search(name)]
    return names if len(names) == 1 and not any(formats[name].type == "number" for name in input_names) else []


def _get_mean_word_count(table: Table, name: str) -> float:
    """Return the mean over the distinct cells. Text without spaces has a word per 8 bytes."""
    return float(np.mean([max(len(text.split()), len(text.encode()) / 8) for text in table[name].texts[:1000]]))


def _find_prose_columns(
    table: Table, names: list[str], formats: dict[str, ColumnFormat], options: DataOptions
) -> list[str]:
    """Return the columns among `names` to tokenize: long texts, or any free text if there are few other inputs."""
    declared_categories = {
        key for key, declared in get_declared_formats(options).items() if declared.type == "category"
    }
    has_few_features = sum(formats[name].type in FEATURE_TYPES for name in names) < 3

    def is_prose(name: str) -> bool:
        if formats[name].type not in ("text", "category") or normalize_column_name(name) in declared_categories:
            return False
        is_long = _get_mean_word_count(table, name) >= MIN_PROSE_WORDS
        if formats[name].type == "text":
            return is_long or has_few_features
        return is_long and len(table[name].texts) > min(table.row_count / 4, 100)

    return list(filter(is_prose, names))


def _format_column_options(formats: dict[str, ColumnFormat]) -> Section:
    """Return the keys `decimal` and `columns`. A decimal separator that all columns share is written once."""
    separators = {column_format.decimal for column_format in formats.values() if column_format.type == "number"}
    shared_separator = separators.pop() if len(separators) == 1 else None
    columns: Section = {}
    for name, column_format in formats.items():
        config = column_format.copy_with(decimal=None if shared_separator else column_format.decimal).to_config()
        if len(config) > 1:
            columns[name] = config
        elif len(formats) <= MAX_LISTED_COLUMNS or column_format.type not in ("number", "category"):
            columns[name] = column_format.type
    return {key: value for key, value in {"decimal": shared_separator, "columns": columns}.items() if value}
