"""Language models, from a text file to generated text."""

from pathlib import Path

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.base.arrays import Dataset
from leafsolve.ops import ReferenceBackend
from leafsolve.training.job import Job
from tests.helpers import make_layer, mark_thorough_except, run_cli

VERSE = "round and round the garden,\nlike a [bold] béar;\n"
CAUSAL = {"type": "Transformer", "num_heads": 2, "causal": True, "repeat": 2}
BODIES = {
    "positions": [{"type": "PositionEmbedding"}, CAUSAL],
    "rotary": [CAUSAL | {"rotary": True, "norm": "rms", "dropout": 0.1}],
    "recurrent": [{"type": "LSTM", "num_output": 6}, {"type": "GRU", "num_output": 8}],
    "convolution": [
        {"type": "Convolution", "num_output": 8, "kernel_size": 3, "pad": 2},
        {"type": "Slice", "axis": 2, "stop": 12},
    ],
}


def make_language_config(body, text=VERSE * 20, **data):
    Path("t.txt").write_text(text, encoding="utf-8")
    net = [{"type": "Embedding", "num_embeddings": 60, "num_output": 8}, *BODIES[body]]
    return {
        "data": {"train": "t.txt", "task": "language", "length": 12, "batch_size": 4} | data,
        "net": [*net, {"type": "Linear", "num_output": 60, "flatten": False}, {"type": "SoftmaxCrossEntropy"}],
        "solver": {"type": "Adam", "base_lr": 0.01},
        "train": {"max_iter": 10},
    }


@pytest.mark.parametrize("tokens", mark_thorough_except(["characters", "subwords"], "subwords"))
@pytest.mark.thorough
def test_init_train_and_generate(tokens):
    Path("t.txt").write_text(VERSE * 200, encoding="utf-8")
    run_cli("init", "t.txt", "--task", "language", "--set", f"data.tokens={tokens}", "--set", "data.length=24")
    leafsolve.train("config.yaml", "run", overrides=["train.max_iter=150"])
    output = run_cli("generate", "run", "--prompt", "round and round the", "--length", 60, "--temperature", 0).stdout
    assert output.startswith(VERSE + "round and")
    model = leafsolve.load("run")
    first, repeated, reseeded = (model.generate("r", 40, 3.0, seed) for seed in (1, 1, 2))
    assert first == repeated != reseeded
    assert run_cli("predict", "run", "t.txt").stdout.startswith("token,prediction,probability\n")


def test_validation_is_the_last_tenth_and_disjoint_from_training():
    data = Job(make_language_config("rotary", "ab" * 450 + "cd" * 50, stride=1)).data
    decode_tokens = np.vectorize(data.preprocessing.inputs.text.decode_token)
    train, val = (part.get_batch(np.arange(len(part))) for part in (data.train, data.val))
    assert set(decode_tokens([*train.values()]).flat) == set("ab")
    assert set(decode_tokens([*val.values()]).flat) == set("cd")
    assert (train["data"][:, 1:] == train["label"][:, :-1]).all()


@pytest.mark.parametrize(("body", "kernels"), [*((body, "cpu") for body in BODIES), ("rotary", "gpu")])
def test_cached_decoding_gives_the_logits_of_a_full_pass(body, kernels):
    job = Job(make_language_config(body))
    model = leafsolve.Model(
        leafsolve.Net(job.config.net, job.graph.input_shapes, kernels=kernels), job.data.preprocessing
    )
    assert model.text_generator.decoder.uses_cache == (body != "convolution")
    name = model.net.graph.output_name
    for seed in (0, 1):
        sequence = np.random.default_rng(seed).integers(1, 20, 12)
        expected = model.net.inference.predict(Dataset({"data": sequence[None]}), [name])[name][0].T
        tokens = sequence[:3].tolist()
        for position, logits in enumerate(model.text_generator.decoder.iterate_logits(tokens, 10), 2):
            np.testing.assert_allclose(logits, expected[position], atol=1e-4)
            tokens += sequence[position + 1 : position + 2].tolist()
    assert len(model.generate("round " * 5, 40)) == 40


def emit_running_sum(tape, x):
    return tape.recur(lambda total: [tape.elementwise(np.add, total, x)], x.shape[:2], length=x.shape[2])[0]


@pytest.mark.parametrize(
    ("declared_reach", "function", "uses_cache"),
    [
        ("earlier", lambda tape, x: tape.map(x.shape, lambda n, c, i: x[n, c, i] + x[n, c, i - 1]), False),
        ("own", lambda tape, x: tape.map(x.shape, lambda n, c, i: x[n, c, i] + np.sin(i / 3)), False),
        ("earlier", lambda tape, x: tape.concat([tape.slice(x, 2, 0, 1), tape.slice(x, 2, 0, 11)], 2), False),
        ("earlier", emit_running_sum, True),
        ("own", lambda tape, x: tape.elementwise(np.tanh, x), True),
    ],
)
def test_plugin_is_cached_only_if_that_gives_the_logits_of_a_full_pass(declared_reach, function, uses_cache):
    job = Job(make_language_config("recurrent"))
    layer = make_layer(function)
    type(layer).reach = declared_reach
    layers = [job.config.net[0], layer, *job.config.net[-2:]]
    net = leafsolve.Net(layers, job.graph.input_shapes, backend=ReferenceBackend())
    decoder = leafsolve.Model(net, job.data.preprocessing).text_generator.decoder
    assert decoder.uses_cache == uses_cache
    sequence = np.arange(1, 13)
    logits = next(decoder.iterate_logits(sequence[:7].tolist(), 1))
    np.testing.assert_allclose(logits, net.predict(sequence[None])[0, :, 6], atol=1e-5)


def test_invalid_prompts_arguments_and_short_texts_are_rejected():
    model = leafsolve.train(make_language_config("recurrent")).model
    with pytest.raises(InputError, match="the prompt holds 'Z'"):
        model.generate("Z")
    with pytest.raises(InputError, match="temperature should be finite and not below 0, but is -1"):
        model.generate("r", temperature=-1)
    with pytest.raises(InputError, match=r"the end of .*t.txt: has 4 tokens, but a window and its label need 13"):
        Job(make_language_config("recurrent", VERSE))
