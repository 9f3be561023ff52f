"""Sequence layers: the size of their plans, and their error messages."""

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError, check_layer
from leafsolve.layers import Attention
from leafsolve.net.passes import PassInput, TrainingPasses
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import ReferenceBackend
from leafsolve.tools.timing import generate_step_source
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import make_config, sample_normal

HEAD = [{"type": "Linear", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}]
MEAN_POOLING = {"type": "Pooling", "pool": "average", "global_pooling": True}


def make_sequence_config(layer, length, **arrays):
    data = {"data": sample_normal(4, 8, length), "label": np.arange(4) % 2} | arrays
    return make_config(data={"train": data, "batch_size": 2}, net=[layer, MEAN_POOLING, *HEAD], train={"max_iter": 3})


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.thorough
def test_recurrence_is_not_unrolled(kernels):
    layer = {"type": "LSTM", "num_output": 8, "bidirectional": True}
    short, long = (
        len(generate_step_source(Job(make_sequence_config(layer, size), [f"kernels={kernels}"])))
        for size in (128, 2048)
    )
    assert long < 1.5 * short


def test_attention_memory_is_linear_in_the_length():
    def get_max_tensor_size(length):
        trace = TrainingTrace(
            Job(make_sequence_config({"type": "Attention", "num_heads": 2, "causal": True}, length)).graph
        )
        return max(x.size for op in trace.ops for x in op.outputs)

    assert get_max_tensor_size(4096) <= 4 * get_max_tensor_size(1024)


def test_attention_with_dropout_passes_the_gradient_check():
    check_layer(Attention(num_heads=2, dropout=0.3, causal=True), (2, 4, 5))


def test_dropout_does_not_depend_on_the_bucket_length():
    layer = {"type": "Transformer", "num_heads": 2, "dropout": 0.5}
    job = Job(make_sequence_config(layer, 40, **{"data.length": np.array([3, 16, 9, 1])}))

    def compute_loss(truncation):
        step = create_train_step(job, {}, ReferenceBackend())
        slot = step.loader.advance_slot()
        assert step.loader.truncations[slot] == (("data", 16),)
        trace = step.loader.get_trace(truncation)
        TrainingPasses(trace, step.net.table, 0, trace.ops).backward(PassInput(1, slot))
        return step.net.backend.read(trace.losses)[slot]

    assert compute_loss((("data", 16),)) == pytest.approx(compute_loss(()), rel=1e-9)


@pytest.mark.thorough
def test_bfloat16_stays_near_float32():
    layer = {"type": "Sequential", "layers": [{"type": "RNN", "num_output": 8}, {"type": "Attention", "num_heads": 1}]}
    exact, rounded = (
        leafsolve.train(make_sequence_config(layer, 9) | {"precision": precision}).metrics[-1]
        for precision in ("float32", "bfloat16")
    )
    assert 0 < abs(rounded["loss"] - exact["loss"]) < 0.02


@pytest.mark.parametrize(
    ("layer", "lengths", "message"),
    [
        ({"type": "GRU", "num_output": 2, "lengths": "n"}, [1, 2, 0, 3], "has 0 in row 2.*from 1 to 5"),
        ({"type": "Attention", "num_heads": 2, "lengths": "n"}, [1, 6, 2, 3], "has 6 in row 1.*from 1 to 5"),
        ({"type": "Transformer", "num_heads": 3}, [1] * 4, "num_heads should divide the 8 channels"),
        ({"type": "PositionEmbedding", "max_length": 4}, [1] * 4, "only 4 positions, for a sequence of 5"),
    ],
)
def test_invalid_sequence_layer_or_lengths_are_rejected(layer, lengths, message):
    with pytest.raises(InputError, match=message):
        Job(make_sequence_config(layer, 5, n=np.array(lengths)))
