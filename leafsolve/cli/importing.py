"""The commands under `leafsolve import`."""

import re
from pathlib import Path
from typing import Annotated

import typer

import leafsolve
from leafsolve.cli.common import DataOverrides, IgnoredItems, print_line

app = typer.Typer(help="Convert another framework's files.", no_args_is_help=True)

OutputDirectory = Annotated[Path, typer.Option(metavar="DIR", help="The directory for model.safetensors and net.yaml.")]


@app.command("caffe")
def convert_caffe(
    prototxt: Annotated[Path, typer.Argument(help="A solver, a training net or a deploy net.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for config.yaml or model.safetensors.")],
    weights: Annotated[Path | None, typer.Option(metavar="X.caffemodel", help="Trained weights.")] = None,
    overrides: DataOverrides = None,
) -> None:
    """Convert Caffe's files to a config or a model."""
    print_line(f"Wrote {leafsolve.import_caffe(prototxt, out, weights, print_line, overrides or ())}")


@app.command("hub")
def convert_hub(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_FOLDER", help="Such as timm/resnet18.a1_in1k.")],
    out: OutputDirectory,
    revision: Annotated[str | None, typer.Option(metavar="R", help="A commit, tag or branch.")] = None,
    ignore: IgnoredItems = None,
) -> None:
    """Convert a Hugging Face model."""
    print_line(f"Wrote {leafsolve.import_hub(name, out, revision, ignore or ())}")


@app.command("onnx")
def convert_onnx(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file.")],
    out: OutputDirectory,
    shape: Annotated[str, typer.Option(metavar="C,H,W", help="A sample's shape, if the file leaves it open.")] = "",
    overrides: DataOverrides = None,
) -> None:
    """Convert an ONNX graph to a model."""
    sample_shape = [int(size) for size in re.findall(r"[0-9]+", shape)]
    print_line(f"Wrote {leafsolve.import_onnx(file, out, sample_shape, overrides or ())}")
