"""The panel of a sweep's best metric against the learning rate, or against another swept number."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from leafsolve.base.terminal import escape_control_characters
from leafsolve.tools.compare.comparison import Comparison, ComparisonRow
from leafsolve.tools.compare.logs import RunGroup
from leafsolve.tools.plots.curves import set_log_scale

COLOR_COUNT = 10  # in Matplotlib's default cycle


class SensitivityPlotter:
    """Draws a line for each combination of the other settings, in the color of its best point's curves."""

    def __init__(self, groups: Sequence[RunGroup], comparison: Comparison) -> None:
        self.rows = comparison.rows
        self.metric = comparison.score
        self.is_lower_better = any(log.get_sign(self.metric) > 0 for group in groups for log in group.runs)
        self.x_key = _select_x_key(self.rows)
        lines: dict[str, list[ComparisonRow]] = {}
        for row in self.rows:
            other_values = [value for key, value in row.settings.items() if key != self.x_key]
            lines.setdefault(repr(other_values), []).append(row)
        self.lines = list(lines.values())
        self.curve_groups = self._select_curve_groups(groups)

    def _select_curve_groups(self, groups: Sequence[RunGroup]) -> list[RunGroup]:
        """Return the groups whose curves are drawn: the best of each line, or all points of a single line."""
        if len(self.lines) > 1:
            rows = [line[0] for line in self.lines]
        else:
            rows = [row for row in self.rows if row.ranked_run_count] or self.rows
        groups_by_first_run = {group.runs[0].path: group for group in groups}
        return [groups_by_first_run[next(iter(row.runs))] for row in rows[:COLOR_COUNT]]

    def draw_panel(self, panel: Axes, log_scale: bool) -> None:
        for index, line in enumerate(self.lines):
            self._draw_line(panel, line, index)
        panel.set(title=escape_control_characters(f"best {self.metric}"), xlabel=escape_control_characters(self.x_key))
        panel.grid(alpha=0.25)
        if min(row.settings[self.x_key] for row in self.rows) > 0:
            set_log_scale(panel, "x")
        means = [row.scores[self.metric].mean for row in self.rows if row.ranked_run_count]
        if log_scale and self.is_lower_better and min(means, default=0) > 0:
            set_log_scale(panel, "y")

    def _draw_line(self, panel: Axes, rows: Sequence[ComparisonRow], index: int) -> None:
        """Draw the means with error bars, and a cross near the top for each point that has failures."""
        color, zorder = (f"C{index}", 3) if index < COLOR_COUNT else ("lightgrey", 2)
        points = sorted((row.settings[self.x_key], *row.scores[self.metric]) for row in rows if row.ranked_run_count)
        if points:
            x, means, stds = np.array(points, float).T
            panel.errorbar(x, means, np.nan_to_num(stds), color=color, marker="o", markersize=4, zorder=zorder)
        if failed_x := [row.settings[self.x_key] for row in rows if row.has_failures]:
            height = 0.98 - 0.03 * (index % COLOR_COUNT)
            panel.plot(failed_x, [height] * len(failed_x), "x", color=color, transform=panel.get_xaxis_transform())
            panel.set_title("× failed", loc="right", fontsize=8, color="grey")


def _select_x_key(rows: Sequence[ComparisonRow]) -> str:
    """Return the swept learning rate, or else the first swept numeric key, or else ""."""
    numeric_keys = [
        key
        for key in rows[0].settings
        if all(type(row.settings[key]) in (int, float) for row in rows) and len({row.settings[key] for row in rows}) > 1
    ]
    return next((key for key in numeric_keys if key.endswith("base_lr")), numeric_keys[0] if numeric_keys else "")
