"""Forecasting: the next steps of time series."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset, needs_float64
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import format_count, format_list, warn
from leafsolve.data.known_fitting import find_future_columns
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, Profiler, Section
from leafsolve.data.sequences.calendar import choose_default_fields
from leafsolve.data.sequences.forecast import get_windows
from leafsolve.data.sequences.known import KNOWN_ARRAY_NAME
from leafsolve.data.sources import open_training_source
from leafsolve.data.tables.options import format_set_argument
from leafsolve.layers import Poisson
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_output_layer
from leafsolve.tasks.calibration import IntervalBasis
from leafsolve.tasks.finetuning_nets import PretrainedModel
from leafsolve.tasks.forecast_data import ForecastDataOptions, SeriesInput, load_series
from leafsolve.tasks.forecast_known import add_known_branch
from leafsolve.tasks.forecast_metrics import ForecastMetrics, compute_forecast_basis, describe_forecasts
from leafsolve.tasks.forecast_nets import build_forecast_recipe
from leafsolve.tasks.forecast_onnx import export_known_inputs, export_lower_bounds
from leafsolve.tasks.forecast_onnx_baseline import BaselineEmitter
from leafsolve.tasks.intervals import IntervalTask
from leafsolve.tasks.metrics import MetricAccumulator
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.recipes import (
    RETRAIN,
    Recipe,
    make_layer,
)

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph


class Forecast(IntervalTask):
    """The net takes (N, columns, length) windows, and gives the horizons of the targets end to end."""

    options_type = ForecastDataOptions
    error_metrics = ("mae", "rmse", "naive_mae", "naive_rmse")
    can_cache_features = False  # the metrics read the windows
    default_loss = "MeanAbsoluteError"
    option_comments: ClassVar[Mapping[str, str]] = {
        **Task.option_comments,
        "series": "the columns that identify a series",
        "calendar": "inputs that are derived from the time of each step",
        "baseline": "the net corrects a forecast of trend and seasons",
        "horizon": "the number of steps to forecast",
        "season": "the period of the seasonal naive baseline, in steps",
    }
    validation_comment = "the latest fraction of the steps is held out for validation; or a path"

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        """The latest steps are held out."""
        assert isinstance(options, ForecastDataOptions)
        return load_series(open_training_source(options).open_training_table(options, self), options, inherited)

    def validate_net(self, graph: NetGraph, preprocessing: Preprocessing) -> None:
        if isinstance(get_output_layer(graph), Poisson):
            raise OptionError("the loss Poisson needs counts, but a forecast scales them: use MeanSquaredError")
        output_count = _get_input(preprocessing).windows.output_count
        if graph.output_shape[1:] != (output_count,):
            raise OptionError(
                f"the net should end in {output_count} outputs, one for each target and step of the horizon, "
                f"not in {graph.output_shape[1:]}"
            )
        known = _get_input(preprocessing).known
        if not (known.is_empty or KNOWN_ARRAY_NAME in graph.input_shapes):
            option = "known_covariates" if known.columns else "calendar"
            raise OptionError(
                f"no layer has the input '{KNOWN_ARRAY_NAME}', which holds data.{option}: pass that key to "
                f"`leafsolve init`, which writes such a net, or pass {format_set_argument(option, value=[])}"
            )

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator:
        return ForecastMetrics(dataset, group, self.calibration, _get_target_names(preprocessing))

    def decode_output(self, output: Array, preprocessing: Preprocessing, dataset: Dataset, start: int) -> Array:
        indices = dataset.select_range(range(start, start + len(output))).indices
        return get_windows(dataset).decode_output(output, indices)

    def get_margins(self, level: float) -> Array:
        margins = super().get_margins(level)
        assert self.calibration
        return margins.repeat(len(self.calibration.step_scales or margins) // len(margins))

    def compute_interval_basis(self, predictions: Array, dataset: Dataset, start: int) -> IntervalBasis:
        indices = dataset.select_range(range(start, start + len(predictions))).indices
        return compute_forecast_basis(get_windows(dataset), indices, predictions, self.calibration)

    def read_targets(self, preprocessing: Preprocessing, dataset: Dataset) -> Array:
        return get_windows(dataset).get_future_targets(dataset.select_range(range(len(dataset))).indices)

    def describe_predictions(
        self, predictions: Array, preprocessing: Preprocessing, dataset: Dataset
    ) -> list[dict[str, Any]]:
        """Return the plot data of `predictions`, the forecasts after the ends of the series of `dataset`."""
        indices = np.arange(len(dataset))
        return describe_forecasts(dataset, indices, predictions, self.calibration, _get_target_names(preprocessing))

    def write_csv(self, file: TextIO, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset) -> None:
        self.write_columns(file, ({"prediction": output} for output in outputs), preprocessing, dataset)

    def write_columns(
        self, file: TextIO, batches: Iterable[Mapping[str, Array]], preprocessing: Preprocessing, dataset: Dataset
    ) -> None:
        """Write one line per series and step."""
        inputs, windows = _get_input(preprocessing), get_windows(dataset)
        time_index, horizon = inputs.windows.timing, inputs.windows.horizon
        first_batch = next(batches := iter(batches))
        names = _get_target_names(preprocessing)
        titles = [f"{key}_{name}" if len(names) > 1 else key for key in first_batch for name in names]
        header = [*time_index.series, "_".join(time_index.time_names), *titles]
        outputs = (np.hstack(list(batch.values())) for batch in chain([first_batch], batches))
        print(*map(escape_csv_field, header), sep=",", file=file)
        is_float64 = any(needs_float64(column.mean(), column.std()) for column in windows.values.T)
        pattern = "{:.15g}" if is_float64 else "{:.7g}"
        for series, output in zip(windows.series, chain.from_iterable(outputs), strict=True):
            times = time_index.format_future_times(series, horizon)
            for time, values in zip(times, output.reshape(-1, horizon).T, strict=True):
                print(*map(escape_csv_field, series.key), time, *map(pattern.format, values), sep=",", file=file)

    def emit_onnx_inputs(self, graph: OnnxGraph, preprocessing: Preprocessing) -> dict[str, str]:
        """Each column is an input with the last `length` steps of each series, none of them missing."""

        inputs = _get_input(preprocessing)
        columns = (graph.add_input(column.name, (inputs.windows.length,), np.float64) for column in inputs.columns)
        channels = [graph.add_node("Unsqueeze", name, graph.add_integers(1)) for name in columns]
        windows = graph.add_node("Concat", *channels, axis=1)
        mean = graph.add_node("ReduceMean", windows, axes=[2])
        centered = graph.add_node("Sub", windows, mean)
        variance = graph.add_node("ReduceMean", graph.add_node("Mul", centered, centered), axes=[2])
        std_floors = graph.add_constant(np.array(inputs.windows.floors)[:, None], np.float64)
        std = graph.add_node("Add", graph.add_node("Sqrt", variance), std_floors)
        data = graph.add_cast(graph.add_node("Div", centered, std))
        if baseline := inputs.windows.baseline:
            factor, offset = BaselineEmitter(graph, inputs.windows, baseline).emit_output_scaling(windows)
        else:
            factor, offset = (graph.add_slice(name, 1, 0, inputs.windows.targets) for name in (std, mean))
        values = {"data": data, "output.factor": factor, "output.offset": offset}
        if not inputs.known.is_empty:
            step_count = inputs.windows.length + inputs.windows.horizon
            values[KNOWN_ARRAY_NAME] = export_known_inputs(graph, inputs.known, step_count, inputs.parse_options)
        return values | {"lower_bounds": export_lower_bounds(graph, windows, inputs.windows, inputs.histories or ())}

    def emit_onnx_tail(
        self, graph: OnnxGraph, output: str, preprocessing: Preprocessing, values: Mapping[str, str]
    ) -> tuple[str, np.dtype[Any]]:
        target_count, dtype = _get_input(preprocessing).windows.targets, np.dtype(np.float64)
        horizons = graph.add_reshape(graph.add_cast(output, dtype), 0, target_count, -1)
        factor, offset = values["output.factor"], values["output.offset"]
        forecasts = graph.add_node("Add", graph.add_node("Mul", horizons, factor), offset)
        return graph.add_node("Flatten", graph.add_node("Max", forecasts, values["lower_bounds"])), dtype

    def create_profile(self, profiler: Profiler) -> DatasetProfile:
        table = profiler.open_table()
        options = ForecastDataOptions.from_config({"baseline": True} | profiler.section | {"train": table})
        data = self.load_data(options, seed=0)
        inputs, windows = _get_input(data.preprocessing), get_windows(data.train).forecast
        time_index, frequency = windows.timing, windows.timing.clock
        future_names = find_future_columns(table, options, time_index, inputs.columns[0])
        if future_names and options.known_covariates is None:
            warn(
                f"{table.source}: {format_list(future_names)} continue after the last target. To forecast from their "
                f"future values, pass {format_set_argument('known_covariates', value=future_names)}"
            )
        step_counts = [len(series.values) for series in get_windows(data.train).series]
        inferred: Section = {
            "time": time_index.time_names if time_index.time_parts else time_index.time.name,
            "day_first": time_index.date_format and time_index.date_format.day_first,
            "step": frequency.step_option,
            "series": time_index.series,
            "baseline": options.baseline,
            "length": windows.length,
            "horizon": windows.horizon,
            "season": windows.season,
            "calendar": choose_default_fields(frequency, step_counts) if options.calendar is None else None,
        }
        section = profiler.section | {key: value for key, value in inferred.items() if value not in (None, [])}
        return DatasetProfile.from_training_data(section, data)

    def build_recipe(self, profile: DatasetProfile) -> Recipe:
        recipe = build_forecast_recipe(profile, _get_input(profile.preprocessing).windows, self.default_loss)
        if profile.section.get("calendar") or profile.section.get("known_covariates"):
            return add_known_branch(recipe, _get_input(profile.preprocessing).windows)
        return recipe

    def build_finetuning_recipe(self, profile: DatasetProfile, base_model: PretrainedModel) -> Recipe:
        net = [make_layer("Pretrained", **base_model.layer_options), make_layer(self.default_loss)]
        return Recipe(
            net, batch_size=64, epochs=1, base_lr=1e-4, weight_decay=0.01, warmup=10, train={"retrain": RETRAIN}
        )

    def describe_profile(self, profile: DatasetProfile, is_inferred: bool) -> str:
        windows = _get_input(profile.preprocessing).windows
        time_index = windows.timing
        names = "' and '".join(time_index.time_names)
        keys = f", with a series for each {' and '.join(time_index.series)}" if time_index.series else ""
        summary = f"Found steps of {time_index.clock} in '{names}'{keys}"
        if not {"length", "horizon"} <= profile.section.keys():
            return f"{summary}: the windows follow the model that is fine-tuned"
        return (
            f"{summary}, and {profile.sample_count:,} windows: {format_count(windows.horizon, 'step')} will be "
            f"forecast from the last {windows.length}"
        )


def _get_target_names(preprocessing: Preprocessing) -> list[str]:
    return [column.name for column in _get_input(preprocessing).target_columns]


def _get_input(preprocessing: Preprocessing) -> SeriesInput:
    assert isinstance(preprocessing.inputs, SeriesInput)
    return preprocessing.inputs
