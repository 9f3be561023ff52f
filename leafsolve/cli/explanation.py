"""The `explain` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import leafsolve
from leafsolve.cli.common import DEVICE_OPTION, DataOverrides, ModelPath, PluginPaths, print_line

if TYPE_CHECKING:
    from leafsolve.model.explanation.attributions import Attributions

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
DEFAULT_SALIENCY_PATH = Path("saliency.png")


def explain_predictions(
    model: ModelPath,
    data: Annotated[
        list[Path], typer.Argument(metavar="DATA", help="Arrays, a table, images, a directory, or a dataset's name.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv or .npy file for every row, or a .png, .svg or .pdf picture."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The class, label or target column to explain.")
    ] = None,
    background: Annotated[
        Path | None, typer.Option(metavar="DATA", help="The rows to compare with. By default, those of DATA.")
    ] = None,
    plugins: PluginPaths = None,
    device: Annotated[str, DEVICE_OPTION] = "auto",
    overrides: DataOverrides = None,
) -> None:
    """Show each column's importance, and write each row's attributions or each image's saliency map."""
    import numpy as np

    from leafsolve.base.errors import InputError
    from leafsolve.base.files import replace_atomically, validate_output_path
    from leafsolve.base.terminal import format_count
    from leafsolve.model.explanation.attributions import Attributions
    from leafsolve.model.explanation.explainer import Explainer
    from leafsolve.model.explanation.files import write_explanation_csv
    from leafsolve.storage.run_files import validate_run_output_path

    if out and out.suffix.lower() not in (".csv", ".npy", *PICTURE_SUFFIXES):
        raise InputError(f"{out}: --out should end in .csv, .npy, .png, .svg or .pdf")
    loaded_model = leafsolve.load(model, plugins or (), device, overrides=overrides or ())
    explainer = Explainer(loaded_model, data if len(data) > 1 else data[0], target, background)
    out = out or (DEFAULT_SALIENCY_PATH if explainer.image_input else None)
    if out:
        validate_run_output_path(out, model, *(plugins or ()))
        input_paths = [*data, background, *(explainer.dataset.file_paths or ())]
        validate_output_path(out, input_paths, loaded_model.preprocessing.fingerprints)

    is_picture = bool(out and out.suffix.lower() in PICTURE_SUFFIXES)
    explanation = explainer.explain_predictions(sample=is_picture or not out)
    rows = format_count(len(explainer.dataset), "image" if explainer.image_input else "row")
    if len(explanation.rows) < len(explainer.dataset):
        rows = f"a sample of {len(explanation.rows):,} of {rows}"
    if isinstance(explanation, Attributions):
        _show_importance(explanation, rows)
    if not out:
        return
    if is_picture:
        from leafsolve.tools.plots.explanations import plot_explanation

        plot_explanation(explanation, out)
    elif out.suffix.lower() == ".csv":
        with replace_atomically(out) as path, path.open("w", encoding="utf-8", newline="") as file:
            write_explanation_csv(file, explanation, explainer.dataset)
    else:
        with replace_atomically(out) as path, path.open("wb") as binary_file:
            np.save(binary_file, explanation.values if isinstance(explanation, Attributions) else explanation.maps)
    print_line(f"Wrote {out}, for {rows}")


def _show_importance(attributions: "Attributions", rows_description: str) -> None:
    from leafsolve.cli.reports import show_table
    from leafsolve.model.explanation.attributions import format_attribution

    rows = ([name, *map(format_attribution, values)] for name, values in attributions.importance.items())
    show_table(["column", *(f"importance for {title}" for title in attributions.target_titles)], rows)
    print_line(f"Importance is the mean absolute attribution in {rows_description}, against {attributions.background}")
