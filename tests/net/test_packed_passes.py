"""Packed passes against one unpacked pass for each sequence."""

import numpy as np
import pytest

from leafsolve.base.errors import InputError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.net import packed_passes
from leafsolve.net.net import Net
from leafsolve.net.packed_passes import PackedPasses, select_row_lengths
from leafsolve.net.packing import pack_sequences
from leafsolve.ops import ReferenceBackend, eliminate_dead_code

VOCABULARY_SIZE, MAX_LENGTH, CHUNK_SIZE = 23, 21, 4
BODY = [
    {"type": "Embedding", "name": "tokens", "num_embeddings": VOCABULARY_SIZE, "num_output": 8},
    {"type": "Transformer", "name": "block", "num_heads": 2, "hidden": 8, "causal": True, "rotary": True},
]
HEAD = {"type": "Linear", "name": "head", "num_output": VOCABULARY_SIZE, "flatten": False}
LOSS = {"type": "SoftmaxCrossEntropy", "ignore_label": -1}
NETS = {
    "trained head": [*BODY, HEAD, LOSS],
    "tied head": [*BODY, HEAD | {"bias": False, "share": "tokens"}, LOSS | {"label_smoothing": 0.1, "loss_weight": 2}],
    "gated": [BODY[0], BODY[1] | {"gated": True, "activation": "silu"}, HEAD, LOSS],
    "frozen body": [*(layer | {"lr_mult": 0} for layer in BODY), HEAD, LOSS | {"reduction": "per_sample"}],
    "class weights": [*BODY, HEAD, LOSS | {"class_weights": list(range(VOCABULARY_SIZE))}],
    "no projection": [*BODY, HEAD, {"type": "Residual", "layers": [HEAD]}, LOSS | {"type": "Hinge"}],
    "two heads": [
        *(*BODY, HEAD, {"type": "Tanh"}, LOSS),
        *(HEAD | {"name": "auxiliary", "inputs": ["tokens"]}, LOSS | {"loss_weight": 0.3}),
    ],
}


def create_sequences():
    rng = np.random.default_rng(0)
    return [
        (data, np.where((rng.random(length) < 0.6) | (np.arange(length) == length - 1), label, -1))
        for length in (5, MAX_LENGTH, 1, 12, 9, 7, 11)
        for data, label in [rng.integers(VOCABULARY_SIZE, size=(2, length))]
    ]


def create_passes(layers, ranks=None, batch_size=1):
    shape = batch_size, MAX_LENGTH
    net = Net(layers, {"data": shape, "label": shape}, backend=ReferenceBackend())
    return net, PackedPasses(net.graph, net.backend, (12, 24), ranks or ProcessGroup(), training=True)


def read_gradients(net):
    return np.concatenate([gradient.numpy().ravel() for gradient in net.learnable_weights_gradients()])


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(packed_passes, "_choose_chunk_size", lambda *_: CHUNK_SIZE)


@pytest.mark.parametrize("layers", NETS.values(), ids=NETS)
def test_gradients_and_metrics_equal_those_of_a_padded_batch(layers):
    sequences = create_sequences()
    data, label = (
        np.stack([np.pad(array, (0, MAX_LENGTH - len(array)), constant_values=padding) for array in arrays])
        for arrays, padding in zip(zip(*sequences, strict=True), (0, -1), strict=True)
    )
    net, passes = create_passes(layers, batch_size=len(sequences))
    loss = passes.add_gradients(pack_sequences(sequences, passes.row_lengths), 1)
    gradients, metrics = read_gradients(net), passes.evaluate(sequences)

    net.table.discard_gradients()
    assert loss == pytest.approx(float(net.forward(data, label)), rel=1e-5)
    net.backward()
    np.testing.assert_allclose(gradients, read_gradients(net), atol=1e-5)
    if layers is not NETS["no projection"]:
        logits = net.predict(data).swapaxes(1, 2)[label >= 0]
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), label[label >= 0]]
        assert metrics.pop("perplexity") == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert metrics == pytest.approx(net.evaluate(data, label), rel=1e-5)


def test_logits_exist_only_for_a_chunk():
    _, passes = create_passes(NETS["tied head"])
    ops = [
        op for trace in (passes.trace_body(24), passes.head) for ops in eliminate_dead_code(trace.phases) for op in ops
    ]
    logit_shapes = {y.shape for op in ops for y in op.outputs if y.shape[:2] == (1, VOCABULARY_SIZE)}
    assert logit_shapes == {(1, VOCABULARY_SIZE, CHUNK_SIZE)}


def test_backward_pass_keeps_no_activation_output_or_gated_product():
    _, passes = create_passes([BODY[0], BODY[1] | {"gated": True, "activation": "silu", "hidden": 20}, HEAD, LOSS])
    forward_ops, backward_ops = passes.trace_body(24).phases
    saved_tensors = {y for op in forward_ops for y in op.outputs} & {x for op in backward_ops for x in op.inputs}
    assert sum(x.shape == (1, 20, 24) for x in saved_tensors) == 2  # the outputs of both projections


def test_dropout_does_not_depend_on_the_rank_count():
    dropout, sequences = {"type": "Dropout", "ratio": 0.3}, create_sequences()

    def compute_gradient_sums(rank, rank_count):
        ranks = ProcessGroup()
        ranks.rank, ranks.size = rank, rank_count
        net, passes = create_passes([*BODY, dropout, HEAD, dropout, LOSS | {"reduction": "per_sample"}], ranks)
        passes.add_gradients(pack_sequences(sequences, passes.row_lengths), 1)
        return read_gradients(net)

    gradients = [compute_gradient_sums(rank, 8) for rank in range(8)]
    assert not all(map(np.any, gradients))  # a rank has no sequence
    np.testing.assert_allclose(sum(gradients), compute_gradient_sums(0, 1), atol=1e-5)


def test_rows_fit_a_table_of_positions():
    net, _ = create_passes([BODY[0], {"type": "PositionEmbedding", "max_length": 30}, HEAD, LOSS])
    row_lengths = select_row_lengths(net.graph, net.backend, np.array([5, MAX_LENGTH]), group_size=7)
    assert row_lengths == (30,)
    data, label = create_sequences()[1]
    metrics = PackedPasses(net.graph, net.backend, row_lengths, ProcessGroup()).evaluate([(data, label)] * 2)
    assert metrics["loss"] == pytest.approx(net.evaluate(data[None], label[None])["loss"], rel=1e-5)


def test_batch_statistics_are_rejected():
    with pytest.raises(InputError, match="layer norm"):
        create_passes([*BODY, {"type": "BatchNorm", "name": "norm"}, HEAD, LOSS])
