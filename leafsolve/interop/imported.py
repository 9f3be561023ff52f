"""Writes the result of an import: a model file, and its net as editable YAML."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.base.files import write_atomically
from leafsolve.config.document import MAX_CONFIG_BYTES, Document, to_yaml
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.interop.building import Config
from leafsolve.net.graph import NetGraph
from leafsolve.net.validation import looks_channels_last
from leafsolve.storage.model_file import ModelFile, write_model

Overrides = Iterable[str] | Mapping[str, Any]

GRAPH_LAYER_NAME = "graph"  # of the one layer of a net from ONNX or PyTorch
DEFAULT_BATCH_SIZE = 8
MODEL_FILE = "model.safetensors"
NET_FILE = "net.yaml"
MAX_NET_FILE_BYTES = MAX_CONFIG_BYTES // 4  # so that a run's resolved config is within the limits too
CONTAINER_KEYS = ("layers", "shortcut")


class ImportedModel(NamedTuple):
    model: ModelFile
    layers: Sequence[Config]  # without default options


def require_new_files(output_directory: Path, file_names: Iterable[str] = (MODEL_FILE, NET_FILE)) -> None:
    """Reject `output_directory` if it already holds any of `file_names`."""
    for file_name in file_names:
        if (output_directory / file_name).exists():
            raise InputError(
                f"{output_directory / file_name}: exists already, and is not overwritten: choose another --out"
            )


def format_layers(layers: Sequence[Config]) -> Iterator[str]:
    """Yield `layers` as YAML: one line per layer, and block style for containers."""
    for config in layers:
        if "definition" in config:
            yield from _format_graph(config)
            continue
        children = {key: config[key] for key in CONTAINER_KEYS if key in config}
        if not children:
            yield f"- {to_yaml(config, flow=True, width=10**6).strip()}"
            continue
        options = [(key, value) for key, value in config.items() if key not in children]
        for index, (key, value) in enumerate(options):
            yield ("  " if index else "- ") + to_yaml({key: value}, flow=True).strip()[1:-1]
        for key, child_layers in children.items():
            yield f"  {key}:"
            yield from (f"    {line}" for line in format_layers(child_layers))


def _format_graph(config: Config) -> Iterator[str]:
    """Yield a Graph layer as YAML, with one line for each node, weight and constant."""

    def format_value(value: Any) -> str:
        return to_yaml(value, flow=True, width=MAX_CONFIG_BYTES).strip()

    for index, key in enumerate(key for key in config if key != "definition"):
        yield ("  " if index else "- ") + format_value({key: config[key]})[1:-1]
    yield "  definition:"
    for key, value in config["definition"].items():
        if key == "nodes" and value:
            yield from ("    nodes:", *(f"      - {format_value(node)}" for node in value))
        elif key in ("weights", "constants"):
            yield from (
                f"    {key}: {{",
                *(f"      {format_value({name: x})[1:-1]}," for name, x in value.items()),
                "    }",
            )
        else:
            yield f"    {format_value({key: value})[1:-1]}"


def _format_net(imported: ImportedModel, model_path: Path) -> str:
    """Return the net file. A graph that is too large for a config is a reference to the model."""
    input_shapes = imported.model.graph.input_shapes
    inputs = ", ".join(f"{name} {shape[1:]}" for name, shape in input_shapes.items())
    usage = "add a loss, and set `net` to this file and `train.weights` to the model"
    lines = list(format_layers(imported.layers))
    if sum(map(len, lines)) > MAX_NET_FILE_BYTES:
        usage = "add a loss, and set `net` to this file"
        reference = {"type": "Pretrained", "model": str(model_path.resolve()), "inputs": next(iter(input_shapes))}
        lines = list(format_layers([reference]))
    comment_lines = [f"# {line}" for line in textwrap.wrap(f"Inputs: {inputs}. To train it, {usage}.", 118)]
    return "".join(f"{line}\n" for line in (*comment_lines, *lines))


def write_imported_model(imported: ImportedModel, output_directory: Path) -> Path:
    """Write the model file and the net file, and return the path of the model file."""
    require_new_files(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_model(output_directory / MODEL_FILE, imported.model)
    write_atomically(output_directory / NET_FILE, _format_net(imported, output_directory / MODEL_FILE).encode())
    return output_directory / MODEL_FILE


def infer_preprocessing(graph: NetGraph, overrides: Overrides, bgr: bool) -> Preprocessing:
    """Return the preprocessing for a net whose files specify none, with the user's `overrides` of `data` keys."""
    return apply_overrides(Preprocessing(inputs=ArrayInput(image=_infer_image_decoding(graph, bgr))), overrides)


def resize_to_text_length(graph: NetGraph, length: int) -> NetGraph:
    """Return `graph` built for texts of `length` tokens. Its inputs of rank 2 have one value per token."""
    shapes = {name: (shape[0], length) if len(shape) == 2 else shape for name, shape in graph.input_shapes.items()}
    return NetGraph(graph.standalone_layers, shapes)


def apply_overrides(preprocessing: Preprocessing, overrides: Overrides) -> Preprocessing:
    """Return a copy of `preprocessing` with the user's `overrides` of `data` keys."""
    document = Document.from_overrides(overrides, "data")
    with document.locate_errors("data"):
        return preprocessing.with_overrides(document.data["data"])


def _infer_image_decoding(graph: NetGraph, bgr: bool) -> ImageDecoding | None:
    """Return a decoding if the net's only input has the shape of an image."""
    shape = graph.input_shapes.get("data", (0,))[1:]
    if len(graph.input_shapes) != 1 or len(shape) != 3:
        return None
    channels_last = looks_channels_last(shape)
    channels, *size = (shape[2], *shape[:2]) if channels_last else shape
    if channels not in (1, 3):
        return None
    image = ImageDecoding(shape=[channels, *size], bgr=bgr, channels_last=channels_last)
    if not channels_last and (larger := graph.resize_inputs({"data": (channels, *(2 * side + 32 for side in size))})):
        image.any_size = any(
            larger.layer_output_shapes[name][1:] != graph.layer_output_shapes[name][1:] for name in graph.output_names
        )
    return image
