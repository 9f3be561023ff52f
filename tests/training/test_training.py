"""The weights, the log and the models of an uninterrupted run."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

import leafsolve
from leafsolve import StopTraining
from tests.helpers import MLP, assert_close, make_config, make_samples

UNLEARNABLE_SAMPLES = make_samples(30, seed=1) | {"label": np.arange(30) % 4}


def get_validation_records(run):
    return [record for record in run.metrics if record["phase"] == "val"]


def test_training_matches_pytorch_from_its_state_dict():
    torch.manual_seed(0)
    module = torch.nn.Sequential()
    module.add_module("hidden", torch.nn.Linear(7, 9, False))
    module.add_module("norm", torch.nn.BatchNorm1d(9))
    module.add_module("tanh", torch.nn.Tanh())
    module.add_module("scores", torch.nn.Linear(9, 4))
    save_file(module.state_dict(), "initial.safetensors")
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    features, labels = map(torch.tensor, make_samples().values())
    losses = []
    for batches in torch.arange(20 * 2 * 5).reshape(20, 2, 5) % 46:
        optimizer.zero_grad()
        loss = sum(torch.nn.functional.cross_entropy(module(features[batch]), labels[batch]) for batch in batches) / 2
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    config = make_config(
        net=[MLP[0] | {"bias": False}, {"type": "BatchNorm", "name": "norm"}, *MLP[1:]],
        data={"shuffle": False},
        solver={"iter_size": 2},
        train={"weights": "initial.safetensors", "log_interval": 8},
    )
    run = leafsolve.train(config, "run")
    expected = {name: tensor.numpy() for name, tensor in module.state_dict().items() if "num_batches" not in name}
    assert_close(load_file("run/model.safetensors"), expected, 1e-4)
    expected_losses = {stop: np.mean(losses[start:stop]) for start, stop in ((0, 8), (8, 16), (16, 20))}
    assert {record["iter"]: record["loss"] for record in run.metrics} == pytest.approx(expected_losses, rel=1e-4)


def test_seed_determines_the_model_and_the_resolved_config_reproduces_it():
    np.savez("d.npz", **make_samples())
    config = make_config(
        data={"train": "d.npz", "val": 0.2}, net=[{"type": "Dropout"}, *MLP], solver={"lr_policy": "cosine"}
    )
    runs = [leafsolve.train(config), leafsolve.train("runs/run/config.yaml"), leafsolve.train(config | {"seed": 1})]
    assert [run.folder.name for run in runs] == ["run", "config", "run-2"]
    original, reproduced, other_seed = ((run.folder / "model.safetensors").read_bytes() for run in runs)
    assert original == reproduced != other_seed


@pytest.mark.parametrize(("early_stopping", "extra_iterations"), [(3, 15), ("2 epochs", 20)])
def test_early_stopping_counts_from_the_best_model(early_stopping, extra_iterations):
    options = {"max_iter": 500, "val_interval": 5, "early_stopping": early_stopping}
    run = leafsolve.train(make_config(data={"val": UNLEARNABLE_SAMPLES}, train=options), "run")
    best_record = min(get_validation_records(run), key=lambda record: record["loss"])
    assert run.iterations == best_record["iter"] + extra_iterations
    assert leafsolve.load("run/best.safetensors").evaluate(UNLEARNABLE_SAMPLES)["loss"] == best_record["loss"]


def test_moving_average_is_validated_and_saved():
    net = [{"type": "BatchNorm"}, *MLP]
    steps = [leafsolve.train(make_config(net=net, train={"max_iter": count})).model.weights() for count in (1, 2, 3)]
    options = {"max_iter": 3, "ema": 0.5, "val_interval": 1}
    run = leafsolve.train(make_config(net=net, data={"val": UNLEARNABLE_SAMPLES}, train=options), "run")
    expected = {name: np.average([step[name] for step in steps], axis=0, weights=[1, 2, 4]) for name in steps[0]}
    assert_close(load_file("run/model.safetensors"), expected, 1e-5)
    assert leafsolve.load("run").evaluate(UNLEARNABLE_SAMPLES)["loss"] == get_validation_records(run)[-1]["loss"]


def test_callbacks_receive_each_record_and_can_stop_the_run():
    def stop_at_iteration_6(record):
        if record["iter"] == 6:
            raise StopTraining

    records = []
    run = leafsolve.train(make_config(train={"log_interval": 2}), callbacks=[records.append, stop_at_iteration_6])
    assert records == run.metrics
    assert run.iterations == 6
    assert (run.folder / "model.safetensors").exists()


def test_callback_error_is_raised_after_a_checkpoint_is_saved(tmp_path):
    def raise_error(record):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        leafsolve.train(make_config(train={"log_interval": 6}), "run", callbacks=raise_error)
    assert [path.name for path in tmp_path.glob("run/**/*.safetensors")] == ["iter-000000006.safetensors"]


def test_tensorboard_events_match_the_log():
    from tensorboardX.proto.event_pb2 import Event

    run = leafsolve.train(make_config(train={"tensorboard": True, "log_interval": 10}))
    content = next(run.folder.glob("tensorboard/events*")).read_bytes()
    losses = {}
    while content:  # each record is a length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(content[:8], "little")
        event = Event.FromString(content[12:end])
        losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "train/loss")
        content = content[end + 4 :]
    assert losses == pytest.approx({record["iter"]: record["loss"] for record in run.metrics})


def test_lbfgs_with_accumulation_equals_a_larger_batch():
    def train_lbfgs(batch_size, iter_size):
        solver = {"type": "LBFGS", "base_lr": 1, "iter_size": iter_size}
        options = {"max_iter": 5, "log_interval": 1}
        return leafsolve.train(make_config(data={"batch_size": batch_size}, solver=solver, train=options))

    full_batch, accumulated = train_lbfgs(46, 1), train_lbfgs(23, 2)
    assert_close(accumulated.model.weights(), full_batch.model.weights(), 1e-3)
    assert full_batch.metrics[-1]["loss"] < full_batch.metrics[0]["loss"] / 2


def test_extra_logits_are_not_classes():
    samples = make_samples()
    samples["label"] = np.array(["no", "yes"])[samples["label"] % 2]
    model = leafsolve.train(make_config(data={"train": samples})).model
    assert model.classes == ["no", "yes"]
    assert model.probabilities(model.predict(samples)).shape == (46, 2)
