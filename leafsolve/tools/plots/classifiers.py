"""Panels of a classifier's precision-recall and calibration curves."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

MAX_NAME_LENGTH = 24


def draw_precision_recall(panel: Axes, results: Mapping[str, Any]) -> None:
    """Draw the curve of each class or label, with a marker at the decision that the model makes."""
    curves = results["curves"]
    class_metrics = results.get("classes") or results["labels"]
    lines = {}
    for name, curve in curves.items():
        recalls, precisions = [0, *curve["recall"]], [curve["precision"][0], *curve["precision"]]
        (line,) = panel.step(recalls, precisions, where="pre")
        lines[line] = f"{name[:MAX_NAME_LENGTH]}: AP {curve['average_precision']:.3f}"
        recall, precision = class_metrics[name]["recall"], class_metrics[name]["precision"]
        if precision is not None:
            (marker,) = panel.plot(recall, precision, "o", color=line.get_color(), markeredgecolor="k", zorder=3)
            if len(curves) == 1:
                lines[marker] = f"threshold {results.get('threshold', 0.5):.3g}"
        if len(curves) == 1:
            lines[panel.axhline(curve["prevalence"], color="grey", linestyle=":")] = "baseline"
    panel.set(title="precision and recall", xlabel="recall", ylabel="precision", xlim=(-0.02, 1.02), ylim=(0, 1.02))
    _add_legend(panel, lines)


def draw_calibration(panel: Axes, results: Mapping[str, Any]) -> None:
    """Draw the observed fraction of positives against the predicted probability."""
    lines = {}
    for name, curve in results["curves"].items():
        (line,) = panel.plot(curve["predicted"], curve["observed"], marker="o", markersize=4)
        lines[line] = name[:MAX_NAME_LENGTH]
    limits = (0, 1.03 * max(panel.dataLim.xmax, panel.dataLim.ymax, 1e-6))
    lines[panel.axline((0, 0), slope=1, color="grey", linestyle=":")] = "calibrated"
    panel.set(title="calibration", xlabel="predicted probability", ylabel="observed fraction", xlim=limits, ylim=limits)
    _add_legend(panel, lines)


def _add_legend(panel: Axes, labels: Mapping[Line2D, str]) -> None:
    """The texts are set afterwards, since some versions of matplotlib omit a label that starts with an underscore."""
    legend = panel.legend(list(labels), ["-"] * len(labels), fontsize=7, framealpha=0.7)
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set_text(label)
    panel.grid(alpha=0.25)
