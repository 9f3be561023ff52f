"""Each solver and each type of plug-in, combined with resuming, MPI, GPU kernels and export."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.base.errors import is_built_in
from leafsolve.data.arrays.caffe_schema import BINARY_MESSAGES
from leafsolve.solvers import ISolver
from tests.helpers import (
    MLP,
    ROOT,
    assert_close,
    assert_same_bits,
    make_config,
    make_samples,
    mark_thorough_except,
    run_cli,
)
from tests.interop.caffe.helpers import HDF5_LAYER, LOGITS_LAYER, format_layer, make_blob
from tests.solvers.helpers import INNER_SOLVERS
from tests.training.test_mpi import MPIEXEC

PLUGIN_PATH = ROOT / "tests/plugin.py"
BUILT_IN_SOLVERS = [cls.__name__ for cls in ISolver.get_registry().values() if is_built_in(cls)]
ALL_SOLVERS = [*BUILT_IN_SOLVERS, "NormalizedMomentum", "HostMomentum"]
REPRESENTATIVE_SOLVERS = ["Adam", "Muon", "LBFGS", "HostMomentum"]  # one for each way of computing an update
MPI_SOLVERS = [*REPRESENTATIVE_SOLVERS, "SAM", "Prodigy"]  # with a second pass, and with sums over all weights

HIDDEN = MLP[0] | {"params": {"weight": {"init": "ramp"}, "bias": {"lr_mult": 0}}}
STATEFUL_NET = [HIDDEN, "BatchNorm", "Dropout", *MLP[2:]]
ELEMENTWISE_PLUGIN_NET = [HIDDEN, "BatchNorm", "SineActivation", "ActivationPenalty", "Dropout", *MLP[2:]]
WHITEN = [{"type": "Whiten", "name": "white"}, {"type": "Add", "inputs": ["white", "white.mixed"]}]
ALL_PLUGINS_NET = [
    HIDDEN,
    "BatchNorm",
    "SineActivation",
    "HostLinear",
    "MeanCentering",
    *WHITEN,
    "ActivationPenalty",
    "Dropout",
    *MLP[2:],
]


def make_plugin_config(solver_type, max_iter=6, net=ALL_PLUGINS_NET, iter_size=2, **sections):
    options = {"line_search": "none", "base_lr": 0.1} if solver_type == "LBFGS" else INNER_SOLVERS.get(solver_type, {})
    return make_config(
        plugins=[PLUGIN_PATH],
        data={"val": 0.2, "batch_size": 6},
        net=net,
        solver={"type": solver_type, "lr_policy": "harmonic", "iter_size": iter_size, **options},
        train={"max_iter": max_iter, "ema": 0.5},
        **sections,
    )


def train_uninterrupted(solver_type, **options):
    return leafsolve.train(make_plugin_config(solver_type, **options)).model.weights()


def train_with_resume(solver_type, **options):
    """Train in the directory `solver_type`, with a stop at iteration 4, and return the final weights."""
    leafsolve.train(make_plugin_config(solver_type, 4, **options), solver_type, quiet=True)
    run = leafsolve.train(make_plugin_config(solver_type, **options), solver_type, resume=True, quiet=True)
    return run.model.weights()


@pytest.mark.parametrize(
    ("solver_type", "iter_size"),
    [
        *mark_thorough_except(
            [(name, 2) for name in ALL_SOLVERS],
            *MPI_SOLVERS,
            "NormalizedMomentum",
            "ScheduleFree",
            "SOAP",
            key=lambda case: case[0],
        ),
        *((name, 1) for name in REPRESENTATIVE_SOLVERS),
    ],
)
@pytest.mark.thorough
def test_every_solver_resumes_exactly_with_plugins(solver_type, iter_size):
    options = {
        "iter_size": iter_size,
        "net": ALL_PLUGINS_NET if solver_type in REPRESENTATIVE_SOLVERS else STATEFUL_NET,
    }
    assert_same_bits(train_with_resume(solver_type, **options), train_uninterrupted(solver_type, **options))


@pytest.mark.thorough
def test_solvers_resume_over_mpi():
    script = "from tests.test_feature_combinations import *\nfor name in MPI_SOLVERS: train_with_resume(name)"
    command = [MPIEXEC, "-genv", "PYTHONPATH", ROOT, "-n", "2", sys.executable, "-c", script]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=600)
    for solver_type in MPI_SOLVERS:
        assert_close(load_file(f"{solver_type}/model.safetensors"), train_uninterrupted(solver_type), 1e-3)


@pytest.mark.parametrize(
    "solver_type", mark_thorough_except(["NormalizedMomentum", "HostMomentum"], "NormalizedMomentum")
)
@pytest.mark.thorough
def test_plugins_resume_in_gpu_kernels_from_a_cpu_checkpoint(solver_type):
    leafsolve.train(make_plugin_config(solver_type, 3), "run")
    model = leafsolve.train(make_plugin_config(solver_type, kernels="gpu"), "run", resume=True).model
    assert "gpu kernels" in model.net.backend.name
    assert_close(model.weights(), train_uninterrupted(solver_type), 1e-4)


def test_python_solver_equals_the_built_in_rule_that_it_implements():
    assert_close(train_uninterrupted("HostMomentum", net=MLP), train_uninterrupted("Momentum", net=MLP), 1e-5)


def test_elementwise_plugins_are_exported(capsys):
    run = leafsolve.train(make_plugin_config("NormalizedMomentum", net=ELEMENTWISE_PLUGIN_NET))
    assert not capsys.readouterr().err
    run_cli("export", run.folder, "--out", "model.onnx", "--plugin", PLUGIN_PATH)
    features = make_samples()["data"]
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": features})
    np.testing.assert_allclose(outputs, run.model.predict(features), atol=1e-5)


def test_plugins_that_cannot_be_exported_cause_a_warning_before_training(capsys):
    warnings = []
    run = leafsolve.train(
        make_plugin_config("NormalizedMomentum"), callbacks=lambda _: warnings.append(capsys.readouterr().err)
    )
    assert warnings[0].count("cannot be exported") == 1
    with pytest.raises(InputError, match="layer hostlinear4 cannot be exported to ONNX"):
        run.model.export("model.onnx")


def test_moving_average_of_a_batch_norm_net_matches_pytorch():
    samples, decay = make_samples(40), 0.8
    net = [MLP[0] | {"bias": False}, {"type": "BatchNorm", "name": "norm"}, *MLP[1:]]
    initial_weights = leafsolve.Model(leafsolve.Net(net, {"data": (5, 7), "label": (5,)})).weights()
    module = torch.nn.Sequential()
    module.add_module("hidden", torch.nn.Linear(7, 9, False))
    module.add_module("norm", torch.nn.BatchNorm1d(9))
    module.add_module("tanh", torch.nn.Tanh())
    module.add_module("scores", torch.nn.Linear(9, 4))
    module.load_state_dict({name: torch.tensor(array) for name, array in initial_weights.items()}, strict=False)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    averages = dict.fromkeys(initial_weights, 0)
    for iteration in range(20):
        features, labels = (torch.tensor(array[iteration % 8 * 5 :][:5]) for array in samples.values())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(features), labels).backward()
        optimizer.step()
        weights = module.state_dict()
        averages = {name: decay * average + (1 - decay) * weights[name].numpy() for name, average in averages.items()}

    config = make_config(
        data={"train": samples, "shuffle": False}, net=net, solver={"type": "SGD", "base_lr": 0.1}, train={"ema": decay}
    )
    expected = {name: average / (1 - decay**20) for name, average in averages.items()}
    assert_close(leafsolve.train(config).model.weights(), expected, 1e-4)


def test_imported_model_is_fine_tuned_resumed_and_exported():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((20, 4, 5, 6), np.float32)
    kernel = rng.standard_normal((2, 4, 3, 3), np.float32)
    body = format_layer(
        "Convolution", "convolution_param { num_output: 2 kernel_size: 3 bias_term: false }", name="conv"
    )
    body += format_layer("BatchNorm", bottoms="y", name="norm") + LOGITS_LAYER.replace('bottom: "x"', 'bottom: "y"')
    layer_blobs = {"conv": [kernel], "norm": [np.float32([2, 4]), np.float32([8, 6]), np.float32([2])]}
    layers = [{"name": name, "blobs": list(map(make_blob, arrays))} for name, arrays in layer_blobs.items()]
    Path("net.caffemodel").write_bytes(BINARY_MESSAGES["Net"](layers=layers).SerializeToString())
    Path("train.prototxt").write_text(
        HDF5_LAYER + body + format_layer("SoftmaxWithLoss", bottoms="s label", name="loss")
    )
    config = leafsolve.import_caffe("train.prototxt", "imported", "net.caffemodel")

    np.savez("new.npz", x=images, label=np.arange(20) % 5)
    overrides = ["data.train=new.npz", "data.val=0.2", "net.ip.num_output=5", "train.ema=0.5"]
    overrides += ["net.conv.lr_mult=0", "net.norm.frozen=true"]
    model = leafsolve.train(config, overrides=overrides).model
    leafsolve.train(config, "resumed", overrides=[*overrides, "train.epochs=3"])
    resumed_model = leafsolve.train(config, "resumed", overrides=overrides, resume=True).model
    assert_same_bits(resumed_model.weights(), model.weights())
    frozen = {"conv.weight": kernel, "norm.running_mean": np.float32([1, 2]), "norm.running_var": np.float32([4, 3])}
    assert_close(model.weights(), frozen, 1e-6)

    model.export("model.onnx")
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": images})
    np.testing.assert_allclose(outputs, model.predict(x=images), atol=1e-4)
