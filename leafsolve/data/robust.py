"""Robust features of a table: ranks, clipped values, date cycles, missing-value indicators and embedding indices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from itertools import accumulate

import numpy as np

from leafsolve.base.arrays import Array, IndexableArray, allocate_array
from leafsolve.config import Options
from leafsolve.config.types import PositiveFloat
from leafsolve.data.dates.formats import SECONDS_PER_DAY, DateFormat
from leafsolve.data.dates.zones import get_utc_offsets
from leafsolve.data.tables.columns import MISSING_CODE, Column, ColumnReader, FeatureMatrix, warn_if_uninformative
from leafsolve.data.tables.dates import read_times

QUANTILE_COUNT = 48
MAX_SAMPLED_ROWS = 100_000  # from which the quantiles are computed
MAX_ONE_HOT_CATEGORIES = 32  # a column with more gets an embedding
RESERVED_CODE_COUNT = 2  # of an embedded column: one for rare values and one for missing values
DATE_PERIODS = (365.2425 * SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, SECONDS_PER_DAY)
CLIP_LIMIT = 4.0  # in standard deviations


class RankEncoding(Options):
    """Maps a number, modulo `period` if that is set, to its rank among the training rows, from −1 to 1."""

    period: PositiveFloat | None = None
    knots: list[float]
    levels: list[float]  # the rank at each knot

    @staticmethod
    def fit(values: Array, period: float | None = None) -> RankEncoding:
        """Fit the encoding to `values`, none of which is missing."""
        values = np.sort(values % period if period else values)
        knots = np.unique(np.quantile(values, np.linspace(0, 1, QUANTILE_COUNT + 1), method="nearest"))
        ranks = np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")
        uniform_levels = np.linspace(-1, 1, len(knots))  # so that a frequent value does not compress the others
        levels = (uniform_levels + np.interp(ranks, ranks[[0, -1]], [-1, 1])) / 2
        return RankEncoding(period=period, knots=knots.tolist(), levels=levels.tolist())

    def encode(self, values: Array) -> Array:
        """Return the rank of each of `values`."""
        return np.asarray(np.interp(values % self.period if self.period else values, self.knots, self.levels))


class FeatureEncoding(Options):
    """The features of a column. A number or a date gives its ranks, and (x − `median`) / `std` clipped to `bounds`."""

    ranks: list[RankEncoding] = []  # noqa: RUF012
    median: float = 0.0
    std: PositiveFloat = 1.0
    bounds: list[float] = [-CLIP_LIMIT, CLIP_LIMIT]  # noqa: RUF012
    has_missing: bool = False  # whether it also gives a missing-value indicator
    date_format: DateFormat | None = None
    has_local_cycles: bool = False  # whether periodic ranks use the zone of `date_format`; format 2 used UTC

    @staticmethod
    def fit(column: Column, values: Array, date_format: DateFormat | None = None) -> FeatureEncoding:
        """Fit the encoding to `values`, which `read_raw_values` gave for the training rows of `column`."""
        if column.categories:
            return FeatureEncoding(has_missing=bool((values == MISSING_CODE).any()))
        is_missing = np.isnan(values)
        sample = values[~is_missing][:: len(values) // MAX_SAMPLED_ROWS + 1]
        low, median, high = np.quantile(sample, [0.02, 0.5, 0.98])
        std = float(sample.clip(low, high).std() or sample.std() or 1)
        local = date_format.to_local(sample) if date_format else sample
        if column.type == "date":
            periods = [period for period in DATE_PERIODS if np.ptp(local) > period and np.ptp(local % period)]
            bounds = [-CLIP_LIMIT, CLIP_LIMIT]
        else:
            periods = []
            extremes = ((np.array([sample.min(), sample.max()]) - median) / std).clip(-CLIP_LIMIT, CLIP_LIMIT)
            bounds = [extremes[0] - 0.5, extremes[1] + 0.5]
        return FeatureEncoding(
            ranks=[RankEncoding.fit(sample), *(RankEncoding.fit(local, period) for period in periods)],
            median=median,
            std=std,
            bounds=bounds,
            has_missing=bool(is_missing.any()),
            date_format=date_format,
            has_local_cycles=bool(periods and date_format and date_format.zone),
        )

    @property
    def cycle_zone(self) -> tzinfo | None:
        """The zone in which the positions in the year, the week and the day are taken. None is UTC."""
        return self.date_format.get_zone() if self.date_format and self.has_local_cycles else None

    def compute_ranks(self, values: Array) -> Iterator[Array]:
        """Yield the result of each of `ranks` for `values`."""
        local = values + get_utc_offsets(self.cycle_zone, values) if self.cycle_zone else values
        return (encoding.encode(local if encoding.period else values) for encoding in self.ranks)

    def standardize(self, values: Array) -> Array:
        """Return `values` standardized and clipped."""
        standardized = (values - self.median) / self.std
        return standardized.clip(self.bounds[0], self.bounds[1], out=standardized)


def read_raw_values(reader: ColumnReader, column: Column, date_format: DateFormat | None = None) -> Array:
    """Return `column` as unscaled numbers, seconds since 1970, or category indices."""
    if column.type == "date":
        return read_times(reader.table, column.name, reader.options, date_format, column.gaps or ()).seconds
    return reader.read_codes(column) if column.categories else reader.read_numbers(column)


def is_embedded(column: Column) -> bool:
    """Return whether `column` has too many categories for one-hot encoding."""
    return len(column.categories or ()) > MAX_ONE_HOT_CATEGORIES


def get_embedding_offsets(columns: Sequence[Column]) -> list[int]:
    """Return the first embedding index of each embedded column, followed by the total number of indices."""
    sizes = (len(column.categories or ()) + RESERVED_CODE_COUNT for column in columns if is_embedded(column))
    return list(accumulate(sizes, initial=0))


def list_feature_sources(
    columns: Sequence[Column], encodings: Sequence[FeatureEncoding] | None
) -> dict[str, list[Column]]:
    """Return the column that each feature encodes, by array name. Without `encodings`, the features are plain."""
    sources: dict[str, list[Column]] = {"data": [], "ranks": [], "codes": []}
    for column, encoding in zip(columns, encodings or [FeatureEncoding()] * len(columns), strict=True):
        sources["ranks"] += [column] * len(encoding.ranks)
        if encodings and is_embedded(column):
            sources["codes"].append(column)
        else:
            sources["data"] += [column] * ((len(column.categories or ()) or 1) + encoding.has_missing)
    return sources


def encode_robust_features(
    reader: ColumnReader, columns: Sequence[Column], encodings: Sequence[FeatureEncoding]
) -> dict[str, IndexableArray]:
    """Read `columns` one at a time, and return the arrays of `encode_raw_features`."""
    raw_values = (
        warn_if_uninformative(reader.table, column, read_raw_values(reader, column, encoding.date_format))
        for column, encoding in zip(columns, encodings, strict=True)
    )
    return encode_raw_features(reader.table.row_count, columns, encodings, raw_values)


def encode_raw_features(
    row_count: int, columns: Sequence[Column], encodings: Sequence[FeatureEncoding], raw_values: Iterable[Array]
) -> dict[str, IndexableArray]:
    """Encode the `raw_values` of each of `columns`, and return those of these arrays that are not empty.

    `data` has clipped values, one-hot categories and missing-value indicators, `ranks` has the ranks, and `codes` has
    the embedding indices.
    """
    offsets = get_embedding_offsets(columns)
    ranks = allocate_array((sum(len(encoding.ranks) for encoding in encodings), row_count), np.float32)
    codes = np.empty((row_count, len(offsets) - 1), np.int32)

    def encode_columns() -> Iterator[Array]:
        """Yield the features of `data`, and fill `ranks` and `codes`, so that each column is read once."""
        rank_rows = iter(ranks)
        code_columns = zip(codes.T, offsets, strict=False)
        for column, encoding, values in zip(columns, encodings, raw_values, strict=True):
            for column_ranks in encoding.compute_ranks(values):
                next(rank_rows)[:] = column_ranks
            if is_embedded(column):
                code_column, offset = next(code_columns)
                code_column[:] = values + offset + RESERVED_CODE_COUNT
                continue
            yield values if column.categories else encoding.standardize(values)
            if encoding.has_missing:
                yield values == MISSING_CODE if column.categories else np.isnan(values)

    category_counts = []  # of each feature of `data`; 0 for a number
    for column, encoding in zip(columns, encodings, strict=True):
        if not is_embedded(column):
            category_counts += [len(column.categories or ()), *[0] * encoding.has_missing]

    arrays: dict[str, IndexableArray] = {}
    if category_counts:
        arrays["data"] = FeatureMatrix(row_count, category_counts, encode_columns())
    else:
        list(encode_columns())
    if len(ranks):
        arrays["ranks"] = FeatureMatrix(row_count, [0] * len(ranks), ranks)
    if codes.size:
        arrays["codes"] = codes
    return arrays
