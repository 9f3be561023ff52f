"""The panel of one series: its history, the forecast with its interval, and the seasonal naive baseline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

MAX_MARKED_STEPS = 16
MAX_TITLE_LENGTH = 40


def draw_forecast(panel: Axes, example: Mapping[str, Any], has_legend: bool) -> None:
    """Draw `example`, an element of what `describe_forecasts` returns."""
    history, steps = example["history"], np.arange(len(example["forecast"]))
    observed = np.array([*history, *example["actual"]], float)
    marker = "." if len(steps) <= MAX_MARKED_STEPS else ""
    panel.plot(np.arange(len(observed)) - len(history), observed, color="black", lw=1, marker=marker, label="actual")
    panel.plot(steps, example["naive"], color="C1", linestyle="--", lw=1, marker=marker, label="seasonal naive")
    panel.plot(steps, example["forecast"], color="C0", marker=marker, label="forecast")
    if "lower" in example:
        edges = [-0.5, *steps, len(steps) - 0.5]  # so that a single step has a width
        lower, upper = (np.pad(example[key], 1, "edge") for key in ("lower", "upper"))
        panel.fill_between(edges, lower, upper, color="C0", alpha=0.2, lw=0, label=f"{example['level']:.0%} interval")
    panel.axvline(-0.5, color="grey", linestyle=":", lw=1)
    panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    title = example["series"][:MAX_TITLE_LENGTH] or "forecast"
    panel.set(title=title, xlabel=f"steps from {example['start']}", ylabel=example["target"])
    if has_legend:
        panel.legend(fontsize=7, framealpha=0.6)
