"""`plot`: a figure of panels for several runs, or for a sweep."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from leafsolve.base.errors import InputError
from leafsolve.base.files import replace_atomically
from leafsolve.base.terminal import escape_control_characters
from leafsolve.storage.run_files import NORM_TYPES, is_metric, read_best_results, validate_run_output_path
from leafsolve.storage.sweep_files import is_sweep
from leafsolve.tools.compare.comparison import rank_groups
from leafsolve.tools.compare.logs import read_groups
from leafsolve.tools.plots.classifiers import draw_calibration, draw_precision_recall
from leafsolve.tools.plots.curves import CurvePlotter
from leafsolve.tools.plots.forecasts import draw_forecast
from leafsolve.tools.plots.sensitivity import SensitivityPlotter

if TYPE_CHECKING:
    from leafsolve.model.model import Model

MAX_LABELED_CLASSES = 12
LEGEND_CHARACTERS_PER_PANEL = 52
RC_PARAMS: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}

PanelDrawer = Callable[[Axes], None]


def plot_runs(
    paths: Sequence[Path], output_path: Path | None, log_scale: bool | None = None, by_time: bool = False
) -> Path:
    """Draw a panel for each metric, the learning rate and each norm type, and return the path of the image.

    Args:
        paths: Run directories, sweep directories or metrics files.
        output_path: The default is curves.png, in the directory that is plotted if there is only one.
        log_scale: Whether losses, errors and the learning rate use a log scale. By default only a sweep's do.
        by_time: Whether the x axis is seconds rather than iterations.
    """
    output_path = output_path or (paths[0] if len(paths) == 1 and paths[0].is_dir() else Path()) / "curves.png"
    _validate_suffix(output_path, "--out")
    groups = read_groups(paths, pool_repeats=True)
    for path in (*paths, *(group.runs[0].path for group in groups)):
        validate_run_output_path(output_path, path)
    is_single_sweep = len(paths) == 1 and is_sweep(paths[0])
    log_scale = is_single_sweep if log_scale is None else log_scale

    panels: list[PanelDrawer] = []
    if is_single_sweep:
        sensitivity = SensitivityPlotter(groups, rank_groups(groups))
        groups = sensitivity.curve_groups
        if sensitivity.x_key:
            panels.append(partial(sensitivity.draw_panel, log_scale=log_scale))
    keys = dict.fromkeys(key for group in groups for run in group.runs for record in run.records for key in record)
    if not keys:
        raise InputError(f"{paths[0]}: has logged nothing yet")
    curves = CurvePlotter(groups, log_scale, by_time)
    metric_keys = [key for key in keys if is_metric(key) and key not in {f"naive_{other}" for other in keys}]
    panels += [partial(curves.draw_metric, key=key) for key in (*metric_keys, "lr")]
    if len(paths) == 1:
        panels += _list_result_panels(read_best_results(paths[0]), "best model")
    for norm_type in NORM_TYPES:
        if layer_keys := [key for key in keys if key.startswith(f"{norm_type}/")]:
            panels.append(partial(curves.draw_norms, norm_type=norm_type, keys=layer_keys))
    _save_figure(panels, curves.legend, output_path)
    return output_path


def plot_results(results: Mapping[str, Any], output_path: Path, title: str) -> None:
    """Draw the panels of one evaluation's `results`, the first under `title`."""
    _validate_suffix(output_path, "--plot")
    if not (panels := _list_result_panels(results, title)):
        raise InputError("--plot: the model's metrics have nothing to draw")
    _save_figure(panels, {}, output_path)


def plot_forecasts(model: "Model", source: Any, output_path: Path) -> None:
    """Draw the forecasts that `model` makes after the end of the first series of `source`."""
    from leafsolve.tasks.forecast import Forecast

    _validate_suffix(output_path, "--out")
    if not isinstance(model.task, Forecast):
        raise InputError(f"--data draws forecasts, but the model's task is {model.task.name}: use `evaluate --plot`")
    name = model.net.graph.output_name
    dataset = model.load_dataset(source, [name])
    examples = model.task.describe_predictions(model.outputs(dataset, name)[name], model.preprocessing, dataset)
    plot_results({"forecasts": examples}, output_path, "")


def _list_result_panels(results: Mapping[str, Any], title: str) -> list[PanelDrawer]:
    """Return the panels for the details that a task's metrics have put in `results`."""
    drawers: list[tuple[str, Callable[..., None]]] = [
        ("confusion", partial(_draw_confusion_matrix, title=title)),
        ("points", partial(_draw_predictions, title=title)),
        ("curves", draw_precision_recall),
        ("curves", draw_calibration),
    ]
    panels: list[PanelDrawer] = [partial(draw, results=results) for key, draw in drawers if results.get(key)]
    examples = enumerate(results.get("forecasts", ()))
    return panels + [partial(draw_forecast, example=example, has_legend=index == 0) for index, example in examples]


def _validate_suffix(output_path: Path, option: str) -> None:
    if output_path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{output_path}: {option} should end in .png, .svg or .pdf")


def _save_figure(panels: Sequence[PanelDrawer], legend: Mapping[str, Line2D], output_path: Path) -> None:
    with rc_context(RC_PARAMS):
        write_figure(_build_figure(panels, legend), output_path)


def write_figure(figure: Figure, output_path: Path) -> None:
    """Escape the texts of `figure`, and write it atomically. Call this inside `rc_context(RC_PARAMS)`."""
    for text in figure.findobj(Text):
        text.set_text(escape_label(text.get_text()))
    with replace_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path)


def escape_label(text: str) -> str:
    """Return `text` without the characters that XML, and so SVG, does not allow."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", escape_control_characters(text))


def _build_figure(panels: Sequence[PanelDrawer], legend: Mapping[str, Line2D]) -> Figure:
    """Draw `panels` in a grid, above `legend`, to which drawing adds entries."""
    column_count = len(panels) if len(panels) <= 3 else min(math.ceil(math.sqrt(len(panels))), 4)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(dpi=120, layout="constrained")
    for number, draw_panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(row_count, column_count, number))
    entry_width = max(map(len, legend), default=0) + 8
    legend_column_count = max(min(LEGEND_CHARACTERS_PER_PANEL * column_count // entry_width, len(legend)), 1)
    legend_row_count = math.ceil(len(legend) / legend_column_count)
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=legend_column_count, frameon=False)
    figure.set_size_inches(4.4 * column_count, 3.4 * row_count + 0.25 * (1 + legend_row_count))
    return figure


def _draw_confusion_matrix(panel: Axes, results: Mapping[str, Any], title: str) -> None:
    """Draw the counts, shaded by their fraction of the actual class."""
    counts = np.array(results["confusion"])
    class_names = [escape_label(name[:12]) for name in results["classes"]]
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    panel.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    panel.set(title=title, xlabel="predicted", ylabel="actual")
    if len(class_names) <= MAX_LABELED_CLASSES:
        panel.set_xticks(range(len(class_names)), class_names, rotation=45, ha="right")
        panel.set_yticks(range(len(class_names)), class_names)
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.5 else "black"
            panel.text(column, row, str(count or ""), ha="center", va="center", color=color, fontsize=7)


def _draw_predictions(panel: Axes, results: Mapping[str, Any], title: str) -> None:
    """Draw predicted against actual values."""
    actual, predicted = results["points"]
    panel.scatter(actual, predicted, s=6, alpha=0.4)
    panel.axline((actual[0], actual[0]), slope=1, color="grey", linestyle=":")
    panel.set(title=title, xlabel="actual", ylabel="predicted")
