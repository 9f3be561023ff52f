"""Writes a model's predictions one batch at a time, so that memory does not limit their number."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError
from leafsolve.base.files import replace_atomically, validate_output_path
from leafsolve.layers.detection import BOX_COLUMNS, Detections
from leafsolve.model.intervals import Interval, predict_interval_batches
from leafsolve.model.model import Model
from leafsolve.model.replies import write_replies
from leafsolve.tasks.chat import Chat
from leafsolve.tasks.csv_output import CsvBatch, write_csv_batches
from leafsolve.tasks.intervals import require_interval_task

Batches = Iterable[Mapping[str, Array]]


def write_predictions(
    model: Model, source: Any, output_path: Path | None, layers: Sequence[str] = (), level: float | None = None
) -> int:
    """Write the predictions of `model` for `source`, and return the number of samples.

    Args:
        model: The model to run.
        source: The samples.
        output_path: A `.csv`, `.npy` or `.npz` file, or a directory if the task writes files. None prints CSV.
        layers: The layers whose outputs are written in place of the net's.
        level: That of the intervals to add.
    """
    graph, task = model.net.graph, model.task
    suffix = output_path.suffix.lower() if output_path else ".csv"
    if level is not None:
        require_interval_task(task).get_margins(level)
        if layers or suffix == ".npy":
            raise InputError("--interval needs an --out that ends in .csv or .npz, and no --layer")
    if output_path and not suffix and task.supports_directory_output and not layers:
        return _write_directory(model, source, output_path)
    if not output_path and task.prefers_directory_output(model.preprocessing) and not layers:
        raise InputError("the model's predictions are files: pass --out with a directory for them")
    if suffix not in (".npy", ".npz", ".csv"):
        alternative = ", or be a directory" if task.supports_directory_output else ""
        raise InputError(f"{output_path}: --out should end in .csv, .npy or .npz{alternative}")
    if output_path:
        input_paths = source if isinstance(source, list) else [source]
        validate_output_path(output_path, input_paths, model.preprocessing.fingerprints)
    if isinstance(task, Chat) and suffix == ".csv" and not layers:
        if output_path is None:
            return write_replies(sys.stdout, model, source)
        with replace_atomically(output_path) as path, path.open("w", encoding="utf-8", newline="") as reply_file:
            return write_replies(reply_file, model, source)
    names = graph.select_outputs(layers) if layers or suffix == ".npz" else [graph.single_output_name]
    if len(names) > 1 and suffix != ".npz":
        raise InputError("the outputs of several layers need an --out that ends in .npz")

    is_decoded = suffix == ".csv" and names == [graph.output_name]
    preprocessing = task.get_decoding_preprocessing(model.preprocessing) if is_decoded else None
    dataset = model.load_dataset(source, names, preprocessing)
    batches: Batches = model.predict_batches(dataset, names)
    write_csv: Callable[[TextIO], None] = partial(
        _write_csv, model=model, dataset=dataset, layer_name=names[0], batches=batches
    )
    if level is not None:
        names, batches = list(Interval._fields), predict_interval_batches(model, dataset, level)
        write_columns = require_interval_task(task).write_columns
        write_csv = partial(write_columns, batches=batches, preprocessing=model.preprocessing, dataset=dataset)
    if output_path is None:
        write_csv(sys.stdout)
        return len(dataset)
    with replace_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
        if suffix == ".csv":
            with io.TextIOWrapper(file, "utf-8", newline="") as text_file:
                write_csv(text_file)
        elif level is None and any(
            map(model.layout.moves_batch_axis, names)
        ):  # so the batches are not contiguous in the file
            _write_arrays(file, model.outputs(dataset, names), suffix)
        elif suffix == ".npy":
            _write_npy_files({names[0]: file}, batches, len(dataset))
        else:
            _write_npz(file, names, batches, len(dataset), output_path.parent)
    return len(dataset)


def _write_directory(model: Model, source: Any, directory: Path) -> int:
    name = model.net.graph.output_name
    dataset = model.load_dataset(source, [name])
    outputs = (batch[name] for batch in model.predict_batches(dataset, [name]))
    model.task.write_directory(directory, outputs, model.preprocessing, dataset)
    return len(dataset)


def _write_arrays(file: IO[bytes], arrays: Mapping[str, Any], suffix: str) -> None:
    if suffix == ".npy":
        np.save(file, *arrays.values())
    else:
        np.savez(file, **arrays)


def _write_npy_files(files: Mapping[str, IO[bytes]], batches: Batches, sample_count: int) -> None:
    """Write each output in `batches` to the file of its name."""
    for index, batch in enumerate(batches):
        for name, array in batch.items():
            if index == 0:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(files[name], header | {"shape": (sample_count, *array.shape[1:])})
            files[name].write(array.tobytes())


def _write_npz(
    file: IO[bytes], names: Sequence[str], batches: Batches, sample_count: int, temporary_directory: Path
) -> None:
    """A ZIP archive takes one member at a time, so all outputs but the first are buffered in temporary files."""
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        buffers = {name: stack.enter_context(tempfile.TemporaryFile(dir=temporary_directory)) for name in names[1:]}
        with archive.open(f"{names[0]}.npy", "w", force_zip64=True) as member:
            _write_npy_files({names[0]: member, **buffers}, batches, sample_count)
        for name, buffer in buffers.items():
            buffer.seek(0)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                copyfileobj(buffer, member)


def _write_csv(file: TextIO, model: Model, dataset: Dataset, layer_name: str, batches: Batches) -> None:
    """Write the output of one layer. The task formats the net's own output."""
    outputs = (batch[layer_name] for batch in batches)
    node = model.net.graph.nodes.get(layer_name)
    if node and isinstance(node.layer, Detections):
        _write_boxes(file, outputs, dataset.file_paths)
    elif layer_name == model.net.graph.output_name:
        model.task.write_csv(file, outputs, model.preprocessing, dataset)
    else:
        write_csv_batches(file, (_format_layer_output(layer_name, output) for output in outputs), dataset)


def _format_layer_output(layer_name: str, output: Array) -> CsvBatch:
    values = output.reshape(len(output), -1)
    return CsvBatch([f"{layer_name}_{index}" for index in range(values.shape[1])], values)


def _write_boxes(file: TextIO, outputs: Iterable[Array], file_paths: list[str] | None) -> None:
    """Write one line per detected box, starting with its sample's file or row."""
    print("file" if file_paths else "row", *BOX_COLUMNS, sep=",", file=file)
    for row, boxes in enumerate(chain.from_iterable(outputs)):
        sample = escape_csv_field(file_paths[row]) if file_paths else row
        for box in boxes[boxes[:, 0] >= 0]:
            print(sample, *(f"{value:.7g}" for value in box), sep=",", file=file)
