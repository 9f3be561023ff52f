"""Imports an ONNX model as one `Graph` layer."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from leafsolve.base.arrays import Array, get_lengths_name
from leafsolve.base.errors import InputError, OptionError, require_file
from leafsolve.base.files import PathLike
from leafsolve.base.terminal import warn
from leafsolve.config.options import to_plain_data
from leafsolve.config.registry import restrict_plugins
from leafsolve.interop.building import Config
from leafsolve.interop.imported import (
    DEFAULT_BATCH_SIZE,
    GRAPH_LAYER_NAME,
    ImportedModel,
    Overrides,
)
from leafsolve.interop.onnx.reading.batch_axis import assign_batch_axes
from leafsolve.interop.onnx.reading.nodes import NodeReader
from leafsolve.interop.onnx.reading.preprocessing import create_model, read_metadata
from leafsolve.interop.onnx.reading.rewriting import rewrite_graph
from leafsolve.interop.onnx.reading.weights import find_weights
from leafsolve.layers import Layer
from leafsolve.layers.graph.definition import GraphConstant, GraphDefinition, GraphInput
from leafsolve.net.graph import NetGraph
from leafsolve.ops import Shape

DEFAULT_IMAGE_SIZE = 224  # for dynamic spatial axes
DEFAULT_SIGNAL_LENGTH = 4096  # for a single channel of floats, such as audio
DEFAULT_LENGTHS = (16, 2, 256)  # for other dynamic axes: the first that the graph accepts


def convert_model(
    model: Any, source: PathLike, sample_shape: Shape | Mapping[str, Shape] = (), overrides: Overrides = (),
    trained_names: Collection[str] | None = None,
) -> ImportedModel:  # fmt: skip
    """Convert the `ModelProto` `model` from the file `source`. Given `trained_names`, only those are trained.

    `sample_shape` is that of every input with dynamic axes, or of each input by name.
    """
    rewrite_graph(model)
    with restrict_plugins(()):
        try:
            definition, weights = read_definition(model, source, trained_names)
            definition, shapes = _trace_shapes(definition, weights, sample_shape)
            configs = _build_layer_configs(definition)
            graph = _build_net(configs, shapes, bool(definition.batch_size))
            tensors = {
                f"{GRAPH_LAYER_NAME}.{name}": weights[name].reshape(weights[name].shape or 1)
                for name in definition.weights
            }
            model_file = create_model(graph, tensors, read_metadata(model), overrides)
        except OptionError as error:
            raise InputError(f"{source}: {error.message}") from error
    if not definition.batch_size:
        warn(f"{source}: the first axis of its inputs is not a batch of independent samples, so they are one sample")
    return ImportedModel(model_file, to_plain_data(configs))


def read_onnx_file(path: Path) -> Any:
    require_file(path)
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: is corrupt, or is not an ONNX file ({error})") from error
    if not model.graph.node:
        raise InputError(f"{path}: is corrupt, or is not an ONNX file: it has no nodes")
    return model


def read_definition(
    model: Any, source: PathLike, trained_names: Collection[str] | None = None
) -> tuple[GraphDefinition, dict[str, Array]]:
    """Return the graph of `model`, for which its whole input is one sample, and the values of its parameters."""
    reader = NodeReader(model, str(source))
    graph_inputs = [entry for entry in model.graph.input if entry.name in reader.dtypes.keys() - reader.arrays.keys()]
    if not graph_inputs:
        raise InputError(f"{source}: none of its outputs depends on an input")
    inputs = [GraphInput(name=entry.name, shape=_read_shape(entry)) for entry in graph_inputs]
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    weights = find_weights(reader.nodes, [x.name for x in inputs], reader.arrays, initializer_names, trained_names)
    dtypes: Mapping[str, Any] = reader.dtypes  # validated by `GraphDefinition`
    definition = GraphDefinition(
        inputs=inputs,
        outputs=[value_info.name for value_info in model.graph.output],
        nodes=reader.nodes,
        weights=weights,
        constants={name: GraphConstant.from_array(x) for name, x in reader.arrays.items() if name not in weights},
        dtypes={name: dtype for name, dtype in dtypes.items() if dtype != "float32"},
    )
    return definition.select_outputs(definition.outputs), {name: reader.arrays[name] for name in weights}


def _read_shape(value_info: Any) -> list[int | None]:
    """Return the declared shape of an input, with None for a dynamic size."""
    tensor_type = value_info.type.tensor_type
    if not tensor_type.HasField("shape"):
        raise OptionError(f"its input {value_info.name} declares no shape")
    if any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in tensor_type.shape.dim):
        raise OptionError(f"its input {value_info.name} has an empty axis")
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim]


def _trace_shapes(
    definition: GraphDefinition, weights: Mapping[str, Array], sample_shapes: Shape | Mapping[str, Shape]
) -> tuple[GraphDefinition, Sequence[Shape]]:
    """Return `definition` with its batch axes, and the static input shapes for which it was traced."""
    float_inputs = (source for source in definition.inputs if source.name not in definition.dtypes)
    has_signal = any(source.shape[1:] in ([None], [1, None]) for source in float_inputs)
    lengths = (DEFAULT_SIGNAL_LENGTH, *DEFAULT_LENGTHS) if has_signal else DEFAULT_LENGTHS
    candidates = (tuple(_resolve_input_shapes(definition, sample_shapes, length)) for length in lengths)
    errors = []
    for shapes in dict.fromkeys(candidates):
        try:
            return assign_batch_axes(definition, weights, shapes), shapes
        except OptionError as error:
            errors.append(error)
    raise errors[0]


def _resolve_input_shapes(
    definition: GraphDefinition, sample_shapes: Shape | Mapping[str, Shape], length: int
) -> list[Shape]:
    """Return a static shape for each input, with 1 for a dynamic first axis."""
    shapes = []
    for source in definition.inputs:
        sizes = source.shape[1:]
        sample_shape = sample_shapes.get(source.name) if isinstance(sample_shapes, Mapping) else sample_shapes
        if sample_shape and (None in sizes or len(definition.inputs) == 1):
            if len(sizes) != len(sample_shape) or any(
                a not in (None, b) for a, b in zip(sizes, sample_shape, strict=True)
            ):
                declared = ", ".join(str(size or "any") for size in sizes)
                raise OptionError(f"--shape {sample_shape} does not match the samples of {source.name}: ({declared})")
            sizes = list(sample_shape)
        if len(sizes) == 3 and not any(sizes):
            raise OptionError(f"its input {source.name} has no static shape: pass a sample's, as in --shape 3,224,224")
        default_size = DEFAULT_IMAGE_SIZE if len(sizes) == 3 else length
        shapes.append((*(size or 1 for size in source.shape[:1]), *(size or default_size for size in sizes)))
    return shapes


def _build_layer_configs(definition: GraphDefinition) -> list[Config]:
    """Return the Graph layer. With several outputs, identity layers give them their names, the first one last."""
    names = [source.name for source in definition.inputs] if len(definition.inputs) > 1 else ["data"]
    first_name, *other_names = dict.fromkeys(definition.outputs)
    sources = {name: f"{GRAPH_LAYER_NAME}.{name}" for name in other_names} | {first_name: GRAPH_LAYER_NAME}
    takes_lengths = any(get_lengths_name(name) in names for name in names)  # as an exported text model does
    options = {"mask_padding": False} if takes_lengths else {}
    return [
        {"type": "Graph", "name": GRAPH_LAYER_NAME, "inputs": names, **options, "definition": definition},
        *({"type": "Power", "name": name, "inputs": [source]} for name, source in sources.items() if other_names),
    ]


def _build_net(configs: Sequence[Config], shapes: Sequence[Shape], has_batch_axis: bool) -> NetGraph:
    batch_shapes = [(DEFAULT_BATCH_SIZE, *shape[has_batch_axis:]) for shape in shapes]
    return NetGraph(list(map(Layer.from_config, configs)), dict(zip(configs[0]["inputs"], batch_shapes, strict=True)))
