"""Pictures of column importance, of one row's attributions, and of saliency maps."""

import math
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from leafsolve.base.terminal import format_number
from leafsolve.model.explanation.attributions import Attributions, format_attribution
from leafsolve.model.explanation.saliency import Saliency, blur_image
from leafsolve.tools.plots.figure import RC_PARAMS, escape_label, write_figure

MAX_BARS = 20
MAX_TARGET_PANELS = 12
MAX_PANEL_COLUMNS = 4
MAX_LABEL_LENGTH = 32
BLUR_FRACTION = 1 / 60  # the standard deviation of the blur of a drawn map, relative to the image's size


def plot_explanation(explanation: Attributions | Saliency, path: Path) -> None:
    """Write a picture of `explanation` to `path`."""
    with rc_context(RC_PARAMS):
        figure = Figure(dpi=120, layout="constrained")
        if isinstance(explanation, Attributions):
            _draw_attributions(figure, explanation)
        else:
            _draw_saliency(figure, explanation)
        write_figure(figure, path)


def _add_panels(figure: Figure, count: int, width: float, height: float) -> list[Axes]:
    """Add a grid of `count` panels of `width` by `height` inches."""
    column_count = min(math.ceil(math.sqrt(count)), MAX_PANEL_COLUMNS)
    row_count = math.ceil(count / column_count)
    figure.set_size_inches(width * column_count, height * row_count)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _shorten_label(text: str) -> str:
    half = MAX_LABEL_LENGTH // 2
    return escape_label(text if len(text) <= MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}")


def _draw_attributions(figure: Figure, attributions: Attributions) -> None:
    """Draw for each target the importance of the columns, or for a single row their signed attributions."""
    titles = attributions.target_titles
    row_count, _, column_count = attributions.values.shape
    panels = _add_panels(figure, min(len(titles), MAX_TARGET_PANELS), 7, 1.3 + 0.25 * min(column_count, MAX_BARS))
    if len(panels) < len(titles):
        figure.suptitle(f"the first {len(panels)} of {len(titles):,} targets")
    for target, panel in enumerate(panels):
        values = attributions.values[:, target]
        lengths = values[0] if row_count == 1 else np.abs(values).mean(axis=0)
        order = np.argsort(-np.abs(lengths), kind="stable")[:MAX_BARS]
        bars = panel.barh(range(len(order)), lengths[order], color=np.where(lengths[order] < 0, "C3", "C0"))
        panel.bar_label(bars, list(map(format_attribution, lengths[order])), padding=3, fontsize=8)
        panel.set_yticks(range(len(order)), [_shorten_label(attributions.columns[index]) for index in order])
        panel.invert_yaxis()
        panel.margins(x=0.18, y=0.02)
        label = f"mean absolute attribution in {row_count:,} rows"
        if row_count == 1:
            baseline, prediction = attributions.baselines[0, target], attributions.predictions[0, target]
            label = f"attribution, from the baseline {format_number(baseline)} to {format_number(prediction)}"
        omitted = f"\n{len(order)} of {column_count:,} columns" if len(order) < column_count else ""
        panel.set(title=_shorten_label(titles[target]), xlabel=label + omitted)


def _draw_saliency(figure: Figure, saliency: Saliency) -> None:
    """Draw each image, beside a grey copy with its blurred map on top."""
    panels = _add_panels(figure, saliency.targets.size, 4.8, 2.9)
    for panel, ((index, target), name) in zip(panels, np.ndenumerate(saliency.targets), strict=True):
        image = saliency.images[index].astype(float)
        image = (image - image.min()) / (np.ptp(image) or 1)
        grey = image.mean(axis=2, keepdims=True).repeat(3, axis=2)
        panel.imshow(np.hstack([image if image.shape[2] == 3 else grey, grey]))
        heat = blur_image(saliency.maps[index, target], BLUR_FRACTION * max(image.shape[:2]))
        heat = (heat - heat.min()) / (np.ptp(heat) or 1)
        heat = np.hstack([np.full_like(heat, np.nan), heat])
        panel.imshow(heat, cmap="inferno", vmin=0, vmax=1, alpha=0.7)
        source = _shorten_label(saliency.files[index]) if saliency.files else f"sample {saliency.rows[index]}"
        prediction = format_number(float(saliency.predictions[index, target]))
        panel.set_title(f"{source}\n{_shorten_label(name)}: {prediction}", fontsize=9)
        panel.set_axis_off()
