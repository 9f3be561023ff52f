"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, or a run directory.")]
DataPath = Annotated[
    Path, typer.Argument(metavar="DATA", help="Arrays, a table, an image, a directory, or a dataset's name.")
]
RunPaths = Annotated[list[Path], typer.Argument(metavar="RUN", help="The directories of runs or sweeps.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one key of the config.")
]
IgnoredItems = Annotated[
    list[str] | None,
    typer.Option(metavar="ITEM", help="A hub model's FILE, FILE:KEY or tensor:NAME to treat as absent."),
]
DataOverrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="data.KEY=VALUE", help="Set an option for reading the data.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="Predict the positive class, or each label, from this probability on."),
]
PluginPaths = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE", help="Run a plug-in that the model needs.")
]
DEVICE_OPTION = typer.Option("--device", metavar="D", help="auto, cpu, gpu, an index, or part of a name.")
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def add_threshold(overrides: list[str] | None, threshold: float | None) -> list[str]:
    """Return `overrides` with the assignment that `--threshold` abbreviates."""
    return [*([] if threshold is None else [f"data.threshold={threshold}"]), *(overrides or ())]


def print_line(text: str) -> None:
    """Print `text` to standard output, with control characters escaped."""
    from leafsolve.base.terminal import Terminal

    Terminal().print_line(text)
