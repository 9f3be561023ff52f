"""The input transform of tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from leafsolve.base.arrays import Dataset, IndexableArray
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.robust import FeatureEncoding, encode_robust_features
from leafsolve.data.sample_weights import add_column_weights
from leafsolve.data.sequences.pairs import PAIR_COLUMN, find_pair_names
from leafsolve.data.sequences.text import Text, TextEncoder
from leafsolve.data.tables.columns import Column, ColumnReader, FeatureMatrix
from leafsolve.data.tables.options import (
    IDENTIFIER_NAME_PATTERN,
    ParseOptions,
    format_set_argument,
    normalize_column_name,
)
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.base import InputTransform, TargetTransform, override_parse_options
from leafsolve.data.transforms.targets import ClassTargets, TableTargets

if TYPE_CHECKING:
    from leafsolve.data.sources import Source

FREE_TEXT_SAMPLE_SIZE = 100
MAX_WORD_BYTES = 20  # a longer cell without spaces is a phrase in a script such as Chinese
LIST_PAIR_COLUMN = "second text in the list"  # distinct from PAIR_COLUMN, which an explicit `text` excludes


def _has_free_text(table: Table, name: str) -> bool:
    """Return whether most distinct cells of the column `name` have several words, with or without spaces."""
    texts = table[name].raw_texts[:FREE_TEXT_SAMPLE_SIZE]
    phrase_count = sum(
        len(text.split()) > 1 or (not text.isascii() and len(text.encode()) > MAX_WORD_BYTES) for text in texts
    )
    return 2 * phrase_count > len(texts)


def _has_words(table: Table, name: str) -> bool:
    """Return whether the column `name` is neither numeric nor named like an identifier."""
    return not (all(table[name].parsed_numbers) or IDENTIFIER_NAME_PATTERN.search(name))


class TableInput(InputTransform):
    """Encodes the `columns` of a table as feature arrays and tokens."""

    columns: list[Column]
    encodings: list[FeatureEncoding] | None = None  # of `feature_columns`, with robust features
    text: TextEncoder | None = None  # of the columns of type text
    pairs: Literal["optional", "required"] | None = None  # whether two text columns are a pair, rather than joined
    identifiers: list[str] | None = None  # the columns that are copied to the predictions
    parse_options: ParseOptions = ParseOptions()
    separator: str | None = None  # of the training file
    _has_explicit_text_columns = False  # whether the override `text` has named them

    @property
    def feature_columns(self) -> list[Column]:
        """The columns that are not text."""
        return [column for column in self.columns if column.type != "text"]

    @property
    def text_columns(self) -> list[Column]:
        return [column for column in self.columns if column.type == "text"]

    def is_imported(self, targets: TargetTransform) -> bool:
        """Return whether this is the text input of an imported model, which was not fitted to any table."""
        return bool(self.text) and (self.pairs == "optional" or not targets.get_columns())

    def get_columns(self) -> list[Column]:
        return self.columns

    def get_text_encoder(self) -> TextEncoder | None:
        return self.text

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        parse_overrides = {key: value for key, value in overrides.items() if not (key == "text" and self.text)}
        result = self.model_copy(update={"parse_options": override_parse_options(self.parse_options, parse_overrides)})
        if len(parse_overrides) == len(overrides):
            return result
        names = overrides["text"] if isinstance(overrides["text"], list) else [overrides["text"]]
        allowed_counts = [1, 2] if self.pairs == "optional" else [len(self.text_columns)]
        if len(names) not in allowed_counts:
            expected = " or ".join(map(str, allowed_counts))
            raise OptionError(f"the number of columns in text should be {expected}, got {len(names)}", "text")
        selected = result._select_text_columns(list(map(str, names)))
        selected._has_explicit_text_columns = True
        return selected

    def _select_text_columns(self, names: Sequence[str]) -> Self:
        text_columns = [self.text_columns[0].copy_with(name=name) for name in names]
        return self.model_copy(update={"columns": [*self.feature_columns, *text_columns]})

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        second_name = LIST_PAIR_COLUMN if self._has_explicit_text_columns else PAIR_COLUMN
        pair_names = [*(column.name for column in self.text_columns), second_name][:2] if self.pairs else []
        request = TableRequest(self.parse_options, self.columns, targets.get_columns(), pair_names=pair_names)
        table = source.read_table(request)
        inputs = self
        if table.has_column(LIST_PAIR_COLUMN):
            inputs = self._select_text_columns(pair_names)
        elif self.is_imported(targets) and not self._has_explicit_text_columns:
            inputs = self._find_text_columns(table, targets)
        return inputs.encode(table, targets, labelled)

    def _find_text_columns(self, table: Table, targets: TargetTransform) -> Self:
        """Return a copy that reads the text pair of `table`, if it has one. Report any other column of free text."""
        name = self.text_columns[0].name
        has_pair = table.has_column(name) and table.has_column(PAIR_COLUMN)
        pair_names = [name, PAIR_COLUMN] if has_pair else find_pair_names(table.names)
        names = pair_names if self.pairs and pair_names else [name]
        used_keys = set(map(normalize_column_name, names))
        unused_names = [other for other in table.names if normalize_column_name(other) not in used_keys]
        other_names = [other for other in unused_names if _has_free_text(table, other)]
        may_be_cross_encoder = self.pairs and len(targets.get_columns()) == 1
        if may_be_cross_encoder and len(names) == 1 and len(other_names) + table.has_column(name) < 2:
            # Either text of the pair may be a single word.
            other_names = [other for other in unused_names if other in other_names or _has_words(table, other)]
        if not table.has_column(names[0]):
            if not other_names:
                return self  # `encode` reports the missing column
            argument = format_set_argument("text", value=other_names[: 2 if self.pairs else 1])
            hint = f"; {table.missing_header_hint}" if table.detected_options.header is False else ""
            raise InputError(f"{table.source}: has no column '{name}', which the model needs: pass {argument}{hint}")
        as_selected = format_set_argument("text", value=names if len(names) == 2 else name)
        if has_pair and not self.pairs:
            raise InputError(
                f"{table.source}: has the column '{PAIR_COLUMN}', but the model takes one text per sample: "
                f"to read only '{name}', pass {as_selected}"
            )
        if other_names:
            is_classifier = isinstance(targets, (ClassTargets, TableTargets))
            if self.pairs and is_classifier and len(names) == 1:
                as_pair = format_set_argument("text", value=[name, other_names[0]])
                raise InputError(
                    f"{table.source}: has the text columns '{name}' and '{other_names[0]}', and the model takes one "
                    f"text or a pair: to read a pair, pass {as_pair}; to read only '{name}', pass {as_selected}"
                )
            warn(
                f"{table.source}: the model reads {format_list(names)}, and not the text in "
                f"{format_list(other_names)}: to confirm that, pass {as_selected}"
            )
        return self._select_text_columns(names)

    def encode(self, table: Table, targets: TargetTransform, labelled: bool) -> Dataset:
        """Encode the rows of `table`. If `labelled`, add the labels and leave out the rows that have none."""
        target_columns = targets.get_columns() if labelled else []
        for column in (*self.columns, *target_columns):
            if not table.has_column(column.name):
                hint = f"; {table.missing_header_hint}" if table.detected_options.header is False else ""
                raise InputError(f"{table.source}: has no column '{column.name}', which the model needs{hint}")
        weight = targets.sample_weight
        weight_columns = [weight] if labelled and weight and table.has_column(weight.name) else []
        reader = ColumnReader(
            table,
            [*self.feature_columns, *target_columns, *weight_columns],
            self.parse_options,
            has_different_separator=table.detected_options.separator != self.separator,
        )
        arrays = self._encode_features(reader)
        if self.text:
            arrays |= self.encode_texts(table, "text" if arrays else "data")
        dataset = Dataset(arrays, table.source)
        if not (labelled and isinstance(targets, TableTargets)):
            return replace(dataset, identifier_columns=self._find_identifier_columns(table, targets))
        labels, labelled_rows = targets.encode(reader)
        dataset = replace(dataset, arrays={**arrays, "label": labels}, indices=labelled_rows)
        return add_column_weights(dataset, reader, weight_columns[0]) if weight_columns else dataset

    def read_texts(self, table: Table) -> list[str]:
        """Return the text columns of each row of `table`, joined by newlines."""
        columns = (table[column.name].to_strings(column.is_verbatim) for column in self.text_columns)
        return ["\n".join(cells) for cells in zip(*columns, strict=True)]

    def read_texts_or_pairs(self, table: Table) -> Sequence[Text]:
        """Return what the tokenizer gets for each row of `table`."""
        if not (self.pairs and len(self.text_columns) == 2):
            return self.read_texts(table)
        first, second = (table[column.name].to_strings(column.is_verbatim) for column in self.text_columns)
        return list(zip(first, second, strict=True))

    def encode_texts(self, table: Table, name: str) -> dict[str, IndexableArray]:
        """Return the tokens of `table` as the array `name`, with the arrays that accompany it."""
        assert self.text
        return dict(self.text.encode_padded(self.read_texts_or_pairs(table), name, table.source))

    def _encode_features(self, reader: ColumnReader) -> dict[str, IndexableArray]:
        if not self.feature_columns:
            return {}
        for message in reader.describe_unknown_labels(self.feature_columns):
            warn(message)
        if self.encodings:
            return encode_robust_features(reader, self.feature_columns, self.encodings)
        return {"data": FeatureMatrix.from_columns(reader, self.feature_columns)}

    def _find_identifier_columns(self, table: Table, targets: TargetTransform) -> dict[str, Callable[[], list[str]]]:
        """Return a reader for each column that was an identifier in training, or is unused and named like one."""
        used_keys = {normalize_column_name(column.name) for column in (*self.columns, *targets.get_columns())}
        identifier_keys = set(map(normalize_column_name, self.identifiers or ()))

        def is_identifier(name: str) -> bool:
            key = normalize_column_name(name)
            return key in identifier_keys or (key not in used_keys and bool(IDENTIFIER_NAME_PATTERN.search(name)))

        return {name: table[name].to_strings for name in table.names if is_identifier(name)}

    def describe_inputs(self, sample_shape: tuple[int, ...]) -> str:
        return "texts in a table" if self.text else "tables"
