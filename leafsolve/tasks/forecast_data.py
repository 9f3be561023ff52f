"""The data of the task `forecast`: its options, its input transform, and the fitting and split of a training table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import warn
from leafsolve.config.types import CaseInsensitive, NameList, PositiveFloat, PositiveInt, accept_single_item
from leafsolve.data.column_formats import get_exact_names, infer_numeric_columns, require_columns
from leafsolve.data.fitting import get_parse_options
from leafsolve.data.forecasting import infer_time_index
from leafsolve.data.known_fitting import fit_known_covariates, validate_calendar
from leafsolve.data.options import COLUMN_OPTIONS
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.sequences.baseline import Baseline, choose_baseline_length, list_seasons
from leafsolve.data.sequences.calendar import CalendarField
from leafsolve.data.sequences.forecast import ForecastOptions, ForecastWindows, get_windows
from leafsolve.data.sequences.history import (
    SeriesHistory,
    add_saved_signs,
    build_evaluation_windows,
    record_histories,
    select_later_windows,
)
from leafsolve.data.sequences.known import KnownInputs
from leafsolve.data.sequences.series import DuplicateAggregation, Series
from leafsolve.data.sources import Source
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ParseOptions, normalize_column_name
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.base import InputTransform, TargetTransform, override_parse_options
from leafsolve.tasks.options import TaskOptions

MAX_DEFAULT_WINDOW_LENGTH = 512
MIN_SEASONAL_FILL_FRACTION = 0.05  # of the steps, which must be missing


class ForecastDataOptions(TaskOptions):
    step: PositiveFloat | str | None = None
    series: NameList | None = None
    repeats: Annotated[DuplicateAggregation, CaseInsensitive] | None = None
    covariates: NameList | None = None
    known_covariates: NameList | None = None
    calendar: Annotated[list[CalendarField], accept_single_item({"type": "string"})] | None = None
    allow_negative: bool | None = None
    baseline: bool | None = None
    horizon: PositiveInt | None = None
    season: PositiveInt | None = None

    def validate_options(self) -> None:
        self.reject_folds()
        super().validate_options()
        self.reject_other_options("the task forecast", (*COLUMN_OPTIONS, "length", "time"))
        for option in ("target", "covariates", "time", "drop"):
            keys = set(map(normalize_column_name, getattr(self, option) or ()))
            for name in self.known_covariates or ():
                if normalize_column_name(name) in keys:
                    message = f"'{name}' is in both {option} and known_covariates: remove it from one"
                    raise OptionError(message, "known_covariates")


class SeriesInput(InputTransform):
    """Reads a table as time series, and cuts those into standardized windows."""

    task = "forecast"

    columns: list[Column]  # the targets, then the covariates
    windows: ForecastOptions
    known: KnownInputs = KnownInputs()
    parse_options: ParseOptions = ParseOptions()
    histories: list[SeriesHistory] | None = None  # format 2 recorded none

    @property
    def target_columns(self) -> list[Column]:
        """The columns that are forecast."""
        return self.columns[: self.windows.targets]

    def get_columns(self) -> list[Column]:
        return [*self.columns, *self.known.columns]

    def get_weight_bound_columns(self) -> list[Column]:
        """Each window is standardized by its own statistics, so the weights suit any target."""
        return self.get_columns()[self.windows.targets :]

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        return self.model_copy(update={"parse_options": override_parse_options(self.parse_options, overrides)})

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        time_index = self.windows.timing
        request = TableRequest(
            self.parse_options, self.get_columns(), self.target_columns, [time_index.time], named_only=True
        )
        table = source.read_table(request)
        series = add_saved_signs(self.windows, self.read_series(table, self.parse_options), self.histories or ())
        if not labelled:
            return self.known.add_to_last_windows(self.windows.build_last_windows(series, table.source))
        if self.histories:
            return self.known.add_to_windows(
                build_evaluation_windows(self.windows, series, self.histories, table.source)
            )
        warn(f"{table.source}: the model does not record where its training data ended, so all steps are scored")
        return self.windows.build_labelled_windows(series, table.source)

    def read_series(self, table: Table, parse_options: ParseOptions) -> list[Series]:
        """Return the series of a table that the transform was not fitted to."""
        known_rows = self.known.read_rows(table, parse_options)
        return self.windows.timing.read_series(table, self.columns, parse_options, known=known_rows)

    def describe_inputs(self, sample_shape: tuple[int, ...]) -> str:
        return "time series"


def load_series(table: Table, options: ForecastDataOptions, inherited: InheritedPreprocessing) -> TrainingData:
    """Fit the transform of the training `table`, and hold out its latest steps."""
    for option in ("time", "series", "covariates", "known_covariates"):
        require_columns(table, getattr(options, option) or (), option)
    previous = inherited.inputs.inputs if inherited.inputs else None
    previous = previous if isinstance(previous, SeriesInput) else None
    if previous and inherited.is_resumed:
        inputs = previous
        series = inputs.read_series(table, get_parse_options(table, options))
    else:
        inputs, series = _fit_series_input(table, options, previous)
    train, val = inputs.known.add_to_windows(inputs.windows.build_labelled_windows(series, table.source)), None
    if options.validation_fraction:
        train_indices, val_indices = _split_windows(get_windows(train), options.validation_fraction)
        if not len(train_indices):
            raise OptionError(
                f"{table.source} is too short to hold out its latest steps: lower length or horizon", "val"
            )
        train, val = replace(train, indices=train_indices), replace(train, indices=val_indices)
    if inputs is not previous or inputs.histories:
        inputs = inputs.model_copy(update={"histories": record_histories(train)})
    if previous and inputs.histories:
        _merge_trained_ticks(inputs, series, previous)
        val = val and _exclude_trained_steps(val, inputs.histories)
    return TrainingData(train, val or None, Preprocessing(inputs=inputs))


def _merge_trained_ticks(inputs: SeriesInput, all_series: Iterable[Series], previous: SeriesInput) -> None:
    """Mark the steps of `all_series` that `previous` was trained on as trained in the histories of `inputs`."""
    frequency = inputs.windows.timing.clock
    if len(inputs.columns) != len(previous.columns) or str(frequency) != str(previous.windows.timing.clock):
        return
    previous_by_key = {tuple(history.key): history for history in previous.histories or ()}
    for series, history in zip(all_series, inputs.histories or (), strict=True):
        if (earlier := previous_by_key.get(series.key)) and earlier.matches(series, frequency.step):
            history.trained_tick = max(history.trained_tick, earlier.trained_tick)
            pairs = zip(earlier.negative_ticks, history.negative_ticks, strict=True)
            history.negative_ticks = [min((tick for tick in pair if tick is not None), default=None) for pair in pairs]


def _exclude_trained_steps(val: Dataset, histories: Iterable[SeriesHistory]) -> Dataset:
    if untrained := select_later_windows(val, [history.trained_tick for history in histories]):
        return untrained
    raise OptionError(
        f"the initial weights were trained on the latest steps of {val.source}: set val to a file of later steps, or 0",
        "val",
    )


def _inherit_options(table: Table, options: ForecastDataOptions, previous: SeriesInput) -> ForecastDataOptions:
    """Return `options`, in which those that are unset have the values that `previous` was trained with."""
    windows, time_index = previous.windows, previous.windows.timing
    defaults: dict[str, Any] = {
        "length": windows.length,
        "horizon": windows.horizon,
        "baseline": windows.baseline is not None,
        "covariates": [column.name for column in previous.columns[windows.targets :]],
        "known_covariates": [column.name for column in previous.known.columns],
        "calendar": previous.known.calendar,
    }
    for option, names in (("time", time_index.time_names), ("series", time_index.series)):
        if names and all(map(table.has_column, names)):
            defaults[option] = names
    if "time" in defaults and time_index.repeats:
        defaults |= {"repeats": time_index.repeats, "step": time_index.clock.step_option}
    return options.model_copy(update={key: value for key, value in defaults.items() if getattr(options, key) is None})


def _fit_series_input(
    table: Table, options: ForecastDataOptions, previous: SeriesInput | None
) -> tuple[SeriesInput, list[Series]]:
    """Return the transform for the training `table`, and the series in it. `previous` is that of initial weights."""
    options = _inherit_options(table, options, previous) if previous else options
    covariates = options.covariates or []
    columns = infer_numeric_columns(table, options, get_exact_names(table, [*(options.target or ()), *covariates]))
    parse_options = get_parse_options(table, options)
    known_names = get_exact_names(table, options.known_covariates or ())
    time_index, rows = infer_time_index(
        table, options, options.series, options.step, options.repeats, [*covariates, *known_names]
    )
    if not previous or time_index.clock.unit == "number":  # initial weights need their fields at any step
        validate_calendar(options.calendar or (), time_index.clock)
    known = _fit_known_inputs(table, options, known_names, columns[0], previous)
    series = time_index.read_series(table, columns, parse_options, rows, known.read_rows(table, parse_options))
    step_count = int(np.median([len(one.values) for one in series]))
    season = options.season or time_index.clock.infer_season(rows.times)
    length, horizon, season = _choose_window_sizes(options, step_count, season)
    baseline = None
    if options.baseline:
        seasons = list_seasons(season, time_index.clock)
        max_step_count = max(len(one.values) for one in series)
        length = options.length or max(choose_baseline_length(seasons, horizon, max_step_count), length)
        if length < 2:
            raise OptionError("baseline needs a length of at least 2: raise length, or set baseline to false", "length")
        baseline = Baseline.create(seasons, length, step_count)
    floors = _compute_std_floors(series, options.validation_fraction)
    if previous and [column.name for column in previous.columns] == [column.name for column in columns]:
        floors = previous.windows.floors
    windows = ForecastOptions(
        timing=time_index,
        targets=len(options.target or ()),
        length=length,
        horizon=horizon,
        season=season,
        floors=floors,
        baseline=baseline,
        fills_by_season=_prefers_seasonal_fill(series, season),
        clips_negative=not options.allow_negative,
    )
    return SeriesInput(columns=columns, windows=windows, known=known, parse_options=parse_options), series


def _fit_known_inputs(
    table: Table, options: ForecastDataOptions, names: list[str], target: Column, previous: SeriesInput | None
) -> KnownInputs:
    """Keep the encoding of `previous` if it has the known covariates `names`, since its weights depend on that."""
    if previous and [column.name for column in previous.known.columns] == names:
        known = previous.known
    else:
        known = fit_known_covariates(table, options, names, target)
    if previous and options.calendar != previous.known.calendar:
        message = f"calendar is {options.calendar}, but the initial weights were trained with {previous.known.calendar}"
        raise OptionError(f"{message}: remove it, or list the first layers under train.reinit", "calendar")
    return known.model_copy(update={"calendar": options.calendar or []})


def _choose_window_sizes(options: ForecastDataOptions, step_count: int, season: int) -> tuple[int, int, int]:
    """Return the window length, the horizon and the season for series with a median of `step_count` steps."""
    if not options.season and 3 * season > step_count:
        season = 1
    default_horizon = min(season, step_count // 8) if season > 1 else min(10, step_count // 20)
    horizon = options.horizon or max(default_horizon, 1)
    preferred_length = max(7 * season if season >= 24 else 4 * season, 2 * horizon, 16)
    length = options.length or max(min(preferred_length, MAX_DEFAULT_WINDOW_LENGTH, step_count // 4), season, 2)
    if season > length and options.season:
        raise OptionError(f"season should not exceed the length of a window, {length}, but is {season}", "season")
    return length, horizon, season if season <= length else 1


def _prefers_seasonal_fill(all_series: Iterable[Series], season: int) -> bool:
    """Return whether many steps of the first target are missing, and the last season has under half the error."""
    targets = [series.values[:, 0] for series in all_series]
    if np.isnan(np.concatenate(targets)).mean() < MIN_SEASONAL_FILL_FRACTION:
        return False
    seasonal_error, step_error = (
        np.ma.masked_invalid(np.concatenate([np.abs(values[lag:] - values[:-lag]) for values in targets])).mean()
        for lag in (season, 1)
    )
    return bool(2 * seasonal_error < step_error)


def _compute_std_floors(series: Iterable[Series], validation_fraction: float) -> list[float]:
    """Return a tenth of each column's smallest nonzero standard deviation over the training steps of a series."""
    training_parts = [one.values[: max(int(len(one.values) * (1 - validation_fraction)), 1)] for one in series]
    stds = np.array([np.ma.masked_invalid(values).std(axis=0).filled(0) for values in training_parts])
    return list(map(float, np.ma.masked_equal(stds, 0).min(axis=0).filled(10) / 10))


def _split_windows(windows: ForecastWindows, validation_fraction: float) -> tuple[Array, Array]:
    """Return the training and validation windows. One point in time separates their labels in all series."""
    ticks, horizon = windows.ticks, windows.forecast.horizon
    first_label_ticks, last_label_ticks = ticks[windows.ends], ticks[windows.ends + horizon - 1]
    boundary = min(np.quantile(ticks, 1 - validation_fraction, method="higher"), first_label_ticks.max())
    return np.flatnonzero(last_label_ticks < boundary), np.flatnonzero(first_label_ticks >= boundary)
