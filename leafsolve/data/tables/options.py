"""The options for parsing a table, and the `--set` arguments that error messages suggest for them."""

import codecs
import json
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.config.types import CaseInsensitive, NameList, NonNegativeInt, PositiveInt
from leafsolve.data.dates.formats import validate_zone

DecimalSeparator = Literal[".", ","]
ColumnType = Literal["number", "category", "date", "identifier", "text", "vector", "labels", "empty"]
DATE_OPTIONS = ("day_first", "year_first", "first_year", "time_zone")
IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|key|no|nr|num|number|row|serial|uuid)\.?$|^id[\W_]|^unnamed|^#$)|[a-z](Id|ID)$"
)


class ParseOptions(Options):
    """How to parse a table file. Options that are unset are detected from the file."""

    encoding: str | None = None  # used if the text is not UTF-8
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    header: bool | NonNegativeInt | NameList | None = None  # whether there is one, its line number, or the column names
    first_line: PositiveInt | None = None  # of the data rows
    last_line: PositiveInt | None = None
    quoting: bool | None = None  # whether quotes enclose cells, rather than being text
    nested_as_text: bool | None = None  # whether each list or struct in a Parquet file is one text
    decimal: DecimalSeparator | None = None
    gaps: NameList | None = None  # additional missing-value markers
    day_first: bool | None = None  # in 01/02/2024
    year_first: bool | None = None  # in 01/02/03
    first_year: Annotated[int, Field(ge=1, le=9900)] | None = None  # the earliest year that two digits denote
    time_zone: str | None = None  # of times without a UTC offset

    def validate_options(self) -> None:
        validate_zone(self.time_zone, "time_zone")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            message = f"unknown encoding '{self.encoding}': expected a codec name such as cp1250"
            raise OptionError(message, "encoding") from None


class ColumnFormat(Options):
    """How to interpret the cells of one column. Options that are unset are inferred when training starts."""

    type: Annotated[ColumnType, CaseInsensitive] | None = None
    decimal: DecimalSeparator | None = None
    unit: str | None = None
    gaps: NameList | None = None  # missing-value markers: all of them for categories, the nonstandard ones for numbers
    zeros: NameList | None = None  # markers that are read as 0
    exact: bool | None = None  # whether categories that differ only in case are distinct, or text is as written
    separator: Annotated[str, Field(min_length=1)] | None = None  # between labels

    @classmethod
    def from_config(cls, value: Any) -> Self:
        return super().from_config({"type": value} if isinstance(value, str) else value)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}

    @property
    def is_verbatim(self) -> bool:
        """Whether the cells are text that is not normalized in any way."""
        return self.type == "text" and bool(self.exact)

    def get_missing_markers(self, options: ParseOptions) -> set[str]:
        """Return the missing-value markers of this column and those of the whole table."""
        return {*(self.gaps or ()), *(options.gaps or ())}

    def copy_with(self, **options: Any) -> Self:
        """Return a copy in which `options` are replaced, without validation."""
        return self.model_copy(update=options)


ExpectedColumns = Mapping[str, ColumnFormat]  # the columns that a table should have, by normalized name


def has_verbatim_text(expected: ExpectedColumns) -> bool:
    """Return whether any of the `expected` columns is text that must be read as it was written."""
    return any(column_format.is_verbatim for column_format in expected.values())


def normalize_column_name(name: str) -> str:
    """Return the key by which column names are compared: it ignores case, and equates spaces and underscores."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def format_set_argument(*keys: str, value: str | list[str]) -> str:
    """Return the shell-quoted `--set` argument that assigns `value` to the path `keys` under `data`."""
    path = ".".join(key if re.fullmatch(r"[\w -]+", key) else json.dumps(key, ensure_ascii=False) for key in keys)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "--set " + shlex.quote(f"data.{path}={text}")
