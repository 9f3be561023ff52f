"""Chunk and step passes over a cache, against a full pass."""

import numpy as np
import pytest

import leafsolve
from leafsolve.model.generation.cached_passes import CachedPasses
from leafsolve.ops import ReferenceBackend

LENGTH = 300  # three blocks of the cache, the last of them partial
BLOCK = {"type": "Transformer", "num_heads": 4, "causal": True, "hidden": 16}
GROUPED = BLOCK | {"num_kv_heads": 2, "rotary": True, "gated": True, "norm": "rms"}
BODIES = {
    "grouped": [GROUPED | {"repeat": 2}],
    "window": [GROUPED | {"sliding_window": 20, "repeat": 2}],
    "relative": [{"type": "PositionEmbedding"}, BLOCK | {"relative_buckets": 8, "repeat": 2}],
    "recurrent": [{"type": "LSTM", "num_output": 6}, {"type": "GRU", "num_output": 8}],
}


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        *((body, None) for body in BODIES),
        ("window", "cpu"),
        pytest.param("window", "gpu", marks=pytest.mark.thorough),
        pytest.param("recurrent", "cpu", marks=pytest.mark.thorough),
    ],
)
def test_any_split_of_the_tokens_gives_the_logits_of_a_full_pass(body, kernels):
    head = {"type": "Linear", "num_output": 20, "flatten": False}
    layers = [{"type": "Embedding", "num_embeddings": 20, "num_output": 16}, *BODIES[body], head]
    reference = leafsolve.Net(layers, {"data": (1, LENGTH)}, backend=ReferenceBackend())
    net = leafsolve.Net(layers, {"data": (1, LENGTH)}, kernels=kernels) if kernels else reference
    passes = CachedPasses(net, LENGTH, is_positional=body != "recurrent")
    for seed, ends in enumerate([(128, 129, 130, 257, 290), (1, 3, 40, 41)]):  # the second starts from a stale cache
        tokens = np.random.default_rng(seed).integers(20, size=LENGTH)
        expected = reference.predict(tokens[None])[0].T
        for start, end in zip((0, *ends), ends, strict=False):
            logits = passes.compute_logits(tokens[start:end].tolist(), start)
            np.testing.assert_allclose(logits, expected[end - 1], atol=1e-4)
