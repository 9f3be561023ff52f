"""Exports a model as an ONNX graph from raw inputs to the result of `predict`."""

from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import set_external_data

from leafsolve.base.files import replace_atomically, validate_output_path, write_atomically
from leafsolve.base.terminal import warn
from leafsolve.interop.onnx.graph import OnnxGraph
from leafsolve.interop.onnx.metadata import create_metadata
from leafsolve.interop.onnx.net import export_net
from leafsolve.interop.onnx.tables import export_table_input
from leafsolve.storage.model_file import ModelFile

MAX_EMBEDDED_BYTES = 2**31 - 2**26  # of all weights in the .onnx file, which protobuf limits to 2 GiB
MAX_INLINE_TENSOR_BYTES = 1024  # of a tensor that stays in the .onnx file when the others are external


def export_onnx(model: ModelFile, output_path: Path) -> None:
    validate_output_path(output_path, (), model.preprocessing.fingerprints)
    proto = _build_graph(model).build_model()
    onnx.helper.set_model_props(proto, create_metadata(model))
    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) < MAX_EMBEDDED_BYTES:
        onnx.checker.check_model(proto)
    else:
        _write_external_data(proto, output_path.with_name(f"{output_path.name}.data"))
    write_atomically(output_path, proto.SerializeToString())


def _build_graph(model: ModelFile) -> OnnxGraph:
    net_graph, preprocessing = model.graph, model.preprocessing
    has_named_outputs = len(net_graph.output_names) > 1 and not net_graph.losses
    output_names = net_graph.output_names if has_named_outputs else [net_graph.output_name]
    graph = OnnxGraph()
    encoded_inputs = export_table_input(graph, preprocessing.table_input) if preprocessing.table_input else {}
    encoded_inputs |= model.task.emit_onnx_inputs(graph, preprocessing)
    outputs, batch_size = export_net(graph, model, output_names, encoded_inputs)
    for name, (value, sample_shape) in zip(output_names, outputs, strict=True):
        dtype = np.dtype(np.float32)
        if name == net_graph.output_name:
            value, dtype = model.task.emit_onnx_tail(graph, value, preprocessing, encoded_inputs)
        graph.add_output(name if has_named_outputs else "output", value, sample_shape, dtype)
    if batch_size:
        graph.set_batch_size(batch_size)
        warn(f"A layer computes differently at other batch sizes, so the ONNX file takes only batches of {batch_size}")
    return graph


def _write_external_data(proto: onnx.ModelProto, path: Path) -> None:
    """Move the large initializers of `proto` to the file `path`, which is replaced atomically."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for tensor in proto.graph.initializer:
            content = tensor.raw_data
            if len(content) > MAX_INLINE_TENSOR_BYTES:
                set_external_data(tensor, path.name, file.tell(), len(content))
                file.write(content)
                tensor.ClearField("raw_data")
    warn(f"The weights are too large for one ONNX file: keep {path} in the same directory")
