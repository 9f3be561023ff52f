"""Scatter-adds on the GPU target."""

import numpy as np
import pytest

from benchmarks.nets import GLOBAL_POOL
from benchmarks.offline import DEFAULT_TARGET
from leafsolve.compiler.plan import Plan
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import TrainingTrace
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_close


@pytest.mark.parametrize("token_count", [65, 1000, 5000, 50_000])
def test_embedding_backward_uses_many_threads(token_count):
    embedding = {"type": "Embedding", "num_embeddings": token_count, "num_output": 64}
    layers = list(map(Layer.from_config, [embedding, GLOBAL_POOL, {"type": "SoftmaxCrossEntropy"}]))
    trace = TrainingTrace(NetGraph(layers, {"data": (64, 512), "label": (64,)}))
    functions = [function for launch in Plan([trace.ops], DEFAULT_TARGET).launches for function in launch.functions]
    backward_functions = [function for function in functions if function.label == "embedding1 backward"]
    assert min(function.item_count * function.group_size for function in backward_functions) >= 1000


@pytest.mark.parametrize("token_count", [7, 3000])
def test_gradients_of_repeated_tokens_are_summed(token_count):
    layers = [{"type": "Embedding", "num_embeddings": token_count, "num_output": 12}]
    arrays = {"data": np.random.default_rng(0).integers(token_count, size=(16, 300))}
    assert_close(*run_with_reference(create_backend(DEFAULT_TARGET), layers, arrays), 1e-5)
