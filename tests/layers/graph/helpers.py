"""Builds small ONNX models, and evaluates them without a device."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from leafsolve.interop.onnx.reading.importer import read_definition
from leafsolve.layers.graph.definition import GraphConstant, GraphInput
from leafsolve.layers.graph.reference import evaluate_graph


def make_model(nodes, inputs, outputs=("y",), opset=17, batch_size=..., **initializers):
    """Return a model whose inputs have the types and shapes of the arrays `inputs`, and `batch_size` if it is given."""

    def describe_input(name, array):
        shape = array.shape if batch_size is ... else (batch_size, *array.shape[1:])
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    graph = helper.make_graph(
        nodes,
        "graph",
        [describe_input(name, np.asarray(array)) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def evaluate_model(model, feeds, constant_inputs=()):
    """Return the outputs of `model`, in float64, with the arrays `feeds` as one sample.

    `constant_inputs` names the feeds that are NumPy constants, or is True for all. The sample is the second of a batch.
    """
    definition, weights = read_definition(model, "model.onnx")
    constant_names = feeds.keys() if constant_inputs is True else constant_inputs or ()
    arrays = {source.name: np.asarray(feeds[source.name]) for source in definition.inputs}
    constants = {
        name: GraphConstant.from_array(array.astype(definition.get_dtype(name)))
        for name, array in arrays.items()
        if name in constant_names
    }
    arrays = {name: array for name, array in arrays.items() if name not in constants} or {"unused": np.zeros(1)}
    inputs = [GraphInput(name=name, shape=[None] * array.ndim) for name, array in arrays.items()]
    definition = definition.model_copy(update={"inputs": inputs, "constants": definition.constants | constants})
    batches = [np.stack([np.flip(array), array]) for array in arrays.values()]
    return [output[1] for output in evaluate_graph(definition, weights, batches)]
