"""Training on packed conversations, against transformers with PEFT."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import leafsolve
from leafsolve.base.failures import DivergedError, Interrupted
from leafsolve.net import packed_passes
from leafsolve.net.packed_passes import CPU_ROW_LENGTH, PackedPasses
from leafsolve.ops import ReferenceBackend
from leafsolve.training import train_step
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import (
    assert_close,
    assert_same_bits,
    load_reference_model,
    mark_thorough_except,
    record_calls,
    write_config_file,
)
from tests.interop.hub.checkpoints import write_decoder
from tests.training.test_mpi import assert_matches_single_process, run_mpi_training

CONVERSATION_COUNT, LEARNING_RATE = 5, 0.2


def write_chats(path, count, seed):
    rng = np.random.default_rng(seed)
    conversations = [
        [
            {"role": role, "content": "".join(rng.choice(list("abcdef"), rng.integers(1, 12)))}
            for role in ["user", "assistant"] * rng.integers(1, 3)
        ]
        for _ in range(count)
    ]
    Path(path).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return conversations


def create_config(model_type="llama", lora={"rank": 2}, solver={}, train={}):  # noqa: B006
    """Write a model and conversations, and return a config that fine-tunes on them."""
    write_decoder(model_type, num_hidden_layers=1, tie_word_embeddings=True)
    write_chats("train.jsonl", CONVERSATION_COUNT, seed=0)
    write_chats("val.jsonl", 2, seed=1)
    return {
        "data": {"train": "train.jsonl", "val": "val.jsonl", "task": "chat", "batch_size": 3, "shuffle": False},
        "net": [{"type": "Pretrained", "model": "model", "lora": lora}, {"type": "SoftmaxCrossEntropy"}],
        "solver": {"type": "SGD", "base_lr": LEARNING_RATE, **solver},
        "train": {"max_iter": 3, "log_interval": 1, "val_interval": 2, **train},
    }


@pytest.fixture(autouse=True)
def use_short_rows(monkeypatch):
    """Make an iteration take several passes."""
    monkeypatch.setattr(packed_passes, "CPU_ROW_LENGTH", 32)
    monkeypatch.setattr(packed_passes, "GPU_ROW_LENGTH", 32)


@pytest.fixture
def use_reference_backend(monkeypatch):
    monkeypatch.setattr(train_step, "open_backend", lambda *_: ReferenceBackend())


def compute_token_losses(model, conversations):
    """Return transformers' cross-entropy at each token of the replies, and whether it predicts that token."""
    tokenizer, logits, labels = transformers.AutoTokenizer.from_pretrained("model"), [], []

    def encode_messages(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    for messages in conversations:
        tokens = torch.tensor(encode_messages(messages))
        all_logits = model(tokens[None]).logits[0]
        for index in range(1, len(messages), 2):
            start = len(encode_messages(messages[:index], add_generation_prompt=True))
            stop = len(encode_messages(messages[: index + 1]))
            logits.append(all_logits[start - 1 : stop - 1])
            labels.append(tokens[start:stop])
    logits, labels = torch.cat(logits), torch.cat(labels)
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(dim=1) == labels


def load_peft_model(weights):
    """Return the base model with the adapter of `weights`."""
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    for name, parameter in get_adapter_parameters(model, weights).items():
        parameter.data = torch.tensor(weights[name])
    return model


def get_adapter_parameters(model, weights):
    """Return the trained parameters of the one-block `model`, by their names in `weights`."""
    names = {"o_proj": "out_proj", "gate_proj": "gate", "up_proj": "linear1", "down_proj": "linear2"}
    parameters = {}
    for peft_name, parameter in model.named_parameters():
        if parameter.requires_grad:
            projection, matrix = peft_name.split(".")[-4:-2]
            suffix = f".{names.get(projection, projection)}.{matrix}.weight"
            (name,) = (name for name in weights if name.endswith(suffix))
            parameters[name] = parameter
    return parameters


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    mark_thorough_except([("llama", None), ("qwen3", "cpu"), ("qwen2", "gpu")], ("llama", None)),
)
def test_adapter_and_validation_equal_those_of_peft(model_type, kernels):
    config = create_config(model_type, solver={"iter_size": 2}) | {"kernels": kernels or "auto"}
    step = create_train_step(Job(config), {}, None if kernels else ReferenceBackend())
    model = load_peft_model(step.model.weights())
    parameters = get_adapter_parameters(model, step.model.weights())
    optimizer = torch.optim.SGD(parameters.values(), LEARNING_RATE)
    conversations, expected_loss_sum = write_chats("train.jsonl", CONVERSATION_COUNT, seed=0) * 4, 0
    for start in (0, 6, 12):
        optimizer.zero_grad()
        loss = compute_token_losses(model, conversations[start : start + 6])[0].mean()
        loss.backward()
        optimizer.step()
        expected_loss_sum += loss.item()
        step.queue_iterations()
    assert step.counters.passes > 2 * step.iteration
    assert step.counters.loss_sum == pytest.approx(expected_loss_sum, rel=1e-5)
    assert_close(step.model.weights(), {name: x.detach().numpy() for name, x in parameters.items()}, 1e-4)

    losses, is_correct = compute_token_losses(model, write_chats("val.jsonl", 2, seed=1))
    loss = losses.mean().item()
    expected = {"loss": loss, "perplexity": np.exp(loss), "accuracy": is_correct.float().mean().item(), "samples": 2}
    assert step.compute_validation_metrics() == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("use_reference_backend")
@pytest.mark.parametrize(
    ("lora", "solver"),
    mark_thorough_except(
        [
            ({"rank": 2, "dropout": 0.2}, {"type": "Adam", "base_lr": 0.01, "clip_gradients": 0.1}),
            ({"rank": 2}, {"type": "LBFGS"}),
            (None, {"type": "ScheduleFree", "base_lr": 0.01}),
        ],
        "Adam",
        key=lambda case: case[1]["type"],
    ),
)
def test_an_interrupted_iteration_resumes_exactly(lora, solver, monkeypatch, capsys):
    config = create_config(lora=lora, solver=solver, train={"ema": 0.5})
    calls = record_calls(monkeypatch, PackedPasses, "_run_row")
    expected_run = leafsolve.train(config, "expected")
    assert re.search(r"train .* tokens/s  0:00:00 left", capsys.readouterr().out)
    last_call_count = len(calls) + len(calls) // 2

    def interrupt_row(*arguments, **options):
        sums = run_row(*arguments, **options)
        if len(calls) == last_call_count:
            signal.raise_signal(signal.SIGINT)
        return sums

    run_row = PackedPasses._run_row
    monkeypatch.setattr(PackedPasses, "_run_row", interrupt_row)
    with pytest.raises(Interrupted):
        leafsolve.train(config, "run")
    assert len(calls) == last_call_count or solver["type"] == "LBFGS"  # a line search is completed
    run = leafsolve.train(config, "run", resume=True)
    assert_same_bits(load_file("run/model.safetensors"), load_file("expected/model.safetensors"))
    assert [record | {"seconds": 0} for record in run.metrics] == [
        record | {"seconds": 0} for record in expected_run.metrics
    ]
    token_counts = Job(config).data.train.token_counts
    assert run.metrics[0]["tokens"] == token_counts[:3].sum()
    metrics = load_reference_model("run/model.safetensors").evaluate("val.jsonl")
    assert metrics == pytest.approx({name: run.metrics[-1][name] for name in metrics}, rel=1e-5)
    assert metrics.keys() >= {"loss", "perplexity", "accuracy"}


@pytest.mark.usefixtures("use_reference_backend")
def test_a_run_resumes_with_longer_conversations():
    config = create_config(train={"max_iter": 1})
    leafsolve.train(config, "run")
    Path("val.jsonl").write_text(json.dumps({"prompt": "b" * 50, "completion": "c" * 50}))
    run = leafsolve.train(config, "run", resume=True, overrides=["train.max_iter=2"])
    assert (run.metrics[-1]["iter"], run.metrics[-1]["samples"]) == (2, 1)


@pytest.mark.thorough
def test_ranks_reach_the_weights_of_a_single_process(monkeypatch):
    monkeypatch.setattr(packed_passes, "CPU_ROW_LENGTH", CPU_ROW_LENGTH)
    config = create_config(lora={"rank": 2, "dropout": 0.2}, solver={"clip_gradients": 0.5})
    config["data"]["batch_size"] = 2  # so a rank has no conversation
    write_config_file(config)
    run_mpi_training(3, "--out", "run")
    assert_matches_single_process("run")


@pytest.mark.thorough
def test_divergence_is_located():
    with pytest.raises(DivergedError, match=r"at iteration [12]: NaN or infinity first appears in the"):
        leafsolve.train(create_config(solver={"base_lr": 1e38}), "run")
