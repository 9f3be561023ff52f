"""Panels of logged values against the iteration or the time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogFormatter, MaxNLocator

from leafsolve.base.arrays import Array
from leafsolve.base.terminal import escape_control_characters
from leafsolve.tools.compare.logs import Record, RunGroup
from leafsolve.tools.compare.settings import format_settings, shorten_keys

MAX_LABELED_LAYERS = 10
MAX_LABEL_LENGTH = 90
MAX_MARKED_POINTS = 29  # a longer curve has no markers
PHASE_STYLES: dict[str, dict[str, Any]] = {
    "train": {"alpha": 0.55, "linewidth": 1.2},
    "val": {"linewidth": 1.8, "linestyle": "--"},
}


def set_log_scale(panel: Axes, axis_name: str) -> None:
    """Make the axis "x" or "y" logarithmic, with plain tick labels because mathtext is disabled."""
    panel.set(**{f"{axis_name}scale": "log"})
    axis = getattr(panel, f"{axis_name}axis")
    default_formatter = LogFormatter(minor_thresholds=(1, 0.4))
    default_formatter.set_axis(axis)

    def format_minor_tick(value: float, position: int) -> str:
        default_formatter.set_locs()
        return f"{value:g}" if default_formatter(value) else ""

    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(FuncFormatter(format_minor_tick))


def _format_group_labels(groups: Sequence[RunGroup]) -> list[str]:
    """Label each group by its differing settings, and also by its path if those are empty or not unique."""
    short_keys = shorten_keys({key for group in groups for key in group.settings})
    descriptions = []
    for group in groups:
        text = format_settings({short_keys[key]: value for key, value in group.settings.items()})
        descriptions.append(text if len(text) <= MAX_LABEL_LENGTH else f"{text[:MAX_LABEL_LENGTH]}…")
    occurrences = Counter(descriptions)
    labels = []
    for group, text in zip(groups, descriptions, strict=True):
        label = text if text and occurrences[text] == 1 else f"{group.runs[0].path} {text}".strip()
        if len(group.runs) > 1:
            label += f" ({len(group.runs)} runs)"
        labels.append(escape_control_characters(label))
    return labels


class CurvePlotter:
    """Draws each group as the mean of its runs, in a band from their minimum to their maximum."""

    def __init__(self, groups: Sequence[RunGroup], log_scale: bool, by_time: bool) -> None:
        self.groups = groups
        self.log_scale = log_scale
        self.by_time = by_time
        labels = _format_group_labels(groups)
        self.legend = {label: Line2D([], [], color=f"C{index}", linewidth=3) for index, label in enumerate(labels)}

    def draw_metric(self, panel: Axes, key: str) -> None:
        """Draw the training and validation curves of a metric, or of the learning rate."""
        for index, group in enumerate(self.groups):
            for phase, style in PHASE_STYLES.items():
                if points := self._draw_curve(panel, group, phase, key, itemgetter(key), color=f"C{index}", **style):
                    self.legend[phase] = Line2D([], [], color="k", **style)
                    if (phase, key) == ("val", "loss"):
                        x, y = points
                        (self.legend["lowest loss"],) = panel.plot(x[y.argmin()], y.min(), "k*", markersize=8)
        log_scale = self.log_scale and (key == "lr" or any(group.runs[0].get_sign(key) > 0 for group in self.groups))
        title = "learning rate" if key == "lr" else key
        title += self._draw_baselines(panel, f"baseline_{key}") or self._draw_baselines(panel, f"naive_{key}")
        self._format_panel(panel, title, log_scale)

    def draw_norms(self, panel: Axes, norm_type: str, keys: Sequence[str]) -> None:
        """Draw a line per layer for a single group, or else a line per group for the norm over all layers."""
        title = norm_type.replace("_", " ")
        if len(self.groups) > 1:
            self._draw_total_norms(panel, keys)
            title += ", all layers"
        else:
            self._draw_layer_norms(panel, keys, show_legend=norm_type == "weight_norm")
        self._format_panel(panel, title, log_scale=True)

    def _draw_total_norms(self, panel: Axes, keys: Sequence[str]) -> None:
        for index, group in enumerate(self.groups):
            if logged_keys := [key for key in keys if any(log.select_records("train", key) for log in group.runs)]:
                get_norm = partial(_compute_total_norm, logged_keys)
                self._draw_curve(panel, group, "train", logged_keys[0], get_norm, color=f"C{index}")

    def _draw_layer_norms(self, panel: Axes, keys: Sequence[str], show_legend: bool) -> None:
        """Color the layers from dark to light, and label an evenly spaced subset."""
        labeled_indices = set(np.linspace(0, len(keys) - 1, MAX_LABELED_LAYERS).round())
        shades = np.linspace(0, 0.9, len(keys))
        handles = {}
        for index, key in enumerate(keys):
            color = colormaps["viridis"](shades[index])
            self._draw_curve(panel, self.groups[0], "train", key, itemgetter(key), color=color)
            if index in labeled_indices:
                handles[escape_control_characters(key.partition("/")[2])] = Line2D([], [], color=color)
        if show_legend:
            panel.legend(handles.values(), handles, fontsize=7, ncols=2, framealpha=0.7)

    def _draw_curve(
        self, panel: Axes, group: RunGroup, phase: str, key: str, get_value: Callable[[Record], float], **style: Any
    ) -> tuple[Array, Array] | None:
        """Plot `get_value` of the records that have `key`, to the end of the shortest run. Return the x and y drawn."""
        logs = [log for log in group.runs if log.select_records(phase, key)]
        logs = [log for log in logs if log.is_rankable] or logs
        if not logs:
            return None
        series = [
            np.transpose([(record["iter"], get_value(record)) for record in log.select_records(phase, key)])
            for log in logs
        ]
        iterations = min((run_iterations for run_iterations, _ in series), key=itemgetter(-1))
        values = np.array([np.interp(iterations, *run_series) for run_series in series])
        x = np.mean([log.interpolate_seconds(iterations) for log in logs], axis=0) if self.by_time else iterations
        y = values.mean(axis=0)
        panel.plot(x, y, marker="o" if len(x) <= MAX_MARKED_POINTS else "", markersize=3, **style)
        if len(logs) > 1:
            panel.fill_between(x, values.min(axis=0), values.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)
        return x, y

    def _draw_baselines(self, panel: Axes, key: str) -> str:
        """Draw each group's baseline. Return a title suffix for one so distant that it would flatten the curves."""
        low, high = panel.dataLim.intervaly
        baselines = [records[-1][key] for group in self.groups if (records := group.runs[0].select_records("val", key))]
        distant_baselines = [value for value in baselines if max(low - value, value - high) > 3 * (high - low) > 0]
        for value in baselines:
            if value not in distant_baselines:
                self.legend["baseline"] = panel.axhline(value, color="grey", linestyle=":")
        return f" (baseline {distant_baselines[0]:.3g})" if distant_baselines else ""

    def _format_panel(self, panel: Axes, title: str, log_scale: bool) -> None:
        """Set the title and the axes. Call this after drawing, since a log scale needs a positive value."""
        panel.set(title=escape_control_characters(title), xlabel="seconds" if self.by_time else "iteration")
        panel.grid(alpha=0.25)
        if not self.by_time:
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if log_scale and panel.dataLim.ymax > 0:
            set_log_scale(panel, "y")


def _compute_total_norm(keys: Sequence[str], record: Record) -> float:
    return math.hypot(*(record.get(key, 0) for key in keys))
