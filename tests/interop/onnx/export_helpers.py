"""Exports nets with random weights, and compares ONNX Runtime with the reference backend."""

import numpy as np
import onnxruntime

from leafsolve import Model, Net
from leafsolve.ops import ReferenceBackend


def sample_normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_model(layers, **input_shapes):
    """Return a model whose weights depend only on their shapes."""
    net = Net(layers, input_shapes, backend=ReferenceBackend())
    for array in net.table.get_arrays().values():
        array.assign(sample_normal(array.shape) / 2)
    return Model(net)


def export_session(model):
    model.export("model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("model.onnx", options)


def assert_exports(layers, shapes):
    """Export the net for the first of `shapes`, and compare it with a net built for each. Return the session."""
    session = export_session(create_model(layers, data=shapes[0]))
    for shape in shapes:
        x = sample_normal(shape)
        expected = create_model(layers, data=shape).outputs(x).values()
        for actual, expected_output in zip(session.run(None, {"data": x}), expected, strict=True):
            np.testing.assert_allclose(actual, expected_output, rtol=1e-4, atol=2e-5)
    return session
