"""Sources of tables. `leafsolve.data.tables` parses them and infers their column formats."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from leafsolve.base.arrays import Dataset
from leafsolve.data.fitting import load_table, open_training_table
from leafsolve.data.image_table_fitting import load_image_table
from leafsolve.data.images.directories import IMAGE_SUFFIXES
from leafsolve.data.options import IMAGE_TABLE_OPTIONS, TABLE_OPTIONS, DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, TrainingData
from leafsolve.data.profiling.base import OptionsParser, Profiler, Section
from leafsolve.data.profiling.tables import TableProfiler
from leafsolve.data.sources.arrays import InMemoryArraySource
from leafsolve.data.sources.base import FileSource, Source
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.parquet_parts import is_parquet_file, walk_data_files
from leafsolve.data.tables.request import TableRequest, read_text_column
from leafsolve.data.tables.streams import get_format_suffix
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.targets import TargetPolicy

# Of files that are never plain text.
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods", ".jsonl", ".ndjson")
MAX_EXAMINED_FILES = 50  # of a directory, to tell Parquet parts from images


class TableSource(Source):
    """Named columns, with one sample per row."""

    description = "a table"
    accepted_options = TABLE_OPTIONS
    is_table = True

    def validate_options(self, options: DataOptions) -> None:
        if options.image:
            options.reject_other_options("a table of images", IMAGE_TABLE_OPTIONS)
        else:
            super().validate_options(options)

    def load_training_data(
        self, options: DataOptions, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing
    ) -> TrainingData:
        if options.image:
            return load_image_table(options, self.get_image_root(), seed, task, inherited)
        return load_table(options, seed, task, inherited)

    def open_training_table(self, options: DataOptions, task: TargetPolicy) -> Table:
        return open_training_table(options, task)

    def create_profiler(self, section: Section, parse_options: OptionsParser) -> Profiler:
        return TableProfiler(self, section, parse_options)


class TableFileSource(TableSource, FileSource):
    """Delimited text, JSON Lines, a spreadsheet or Parquet, in a file or on standard input."""

    @staticmethod
    def matches(value: Path) -> bool:
        """Match any file: the format of a table is detected from its content."""
        return True

    def _parse_table(self, request: TableRequest) -> Table:
        return request.open_table(self.value)

    def read_texts(self, parse_options: ParseOptions, verbatim: bool) -> list[str] | None:
        is_table = get_format_suffix(self.path) in TABLE_SUFFIXES or self.path.is_dir()
        return read_text_column(self.value, parse_options, verbatim) if is_table else None


class ParquetDirectorySource(TableFileSource):
    """A directory of Parquet parts, which may have Hive partitions."""

    @staticmethod
    def matches(value: Path) -> bool:
        files = list(islice(walk_data_files(value), MAX_EXAMINED_FILES))
        return not any(file.suffix.lower() in IMAGE_SUFFIXES for file in files) and any(map(is_parquet_file, files))


class InMemoryTableSource(TableSource):
    """A data frame, one of its rows, a pair (data frame, targets), or a list of row mappings."""

    @staticmethod
    def matches(value: Any) -> bool:
        first = value[0] if isinstance(value, list | tuple) and value else value
        is_row_list = isinstance(value, list) and isinstance(first, Mapping)
        return is_row_list or hasattr(first, "columns") or isinstance(value, Table) or _is_frame_row(value)

    def read_samples(self, inputs: ArrayInput, targets: TargetTransform, labelled: bool) -> Dataset:
        """Read a numeric data frame as a matrix."""
        return InMemoryArraySource(self.value).read_samples(inputs, targets, labelled)

    def read_table(self, request: TableRequest) -> Table:
        return request.open_table(self.value)

    def read_texts(self, parse_options: ParseOptions, verbatim: bool) -> list[str] | None:
        return read_text_column(self.value, parse_options, verbatim)


def _is_frame_row(value: Any) -> bool:
    is_series = hasattr(value, "to_dict") and getattr(value, "ndim", 2) == 1
    return is_series and isinstance(next(iter(value.keys()), 0), str)
