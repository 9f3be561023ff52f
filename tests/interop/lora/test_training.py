"""Adapters in a run, in `init`, and in ONNX files."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.interop.lora.merging import merge_adapters
from leafsolve.interop.onnx_importer import import_onnx
from leafsolve.ops import ReferenceBackend
from leafsolve.storage.model_file import read_model
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import assert_close, make_config, sample_normal
from tests.interop.hub.checkpoints import write_bert
from tests.interop.lora.models import (
    CONVOLUTIONS,
    DATA,
    TRANSFORMER,
    create_adapted_net,
    list_adapted_names,
    randomize_trained_weights,
)


@pytest.mark.parametrize("solver", ["SGD", "Muon", "ScheduleFree"])
def test_a_run_changes_and_checkpoints_only_the_adapters(solver):
    create_adapted_net(CONVOLUTIONS)
    net = [{"type": "Pretrained", "model": "base.safetensors", "lora": {"rank": 2}}, "SoftmaxCrossEntropy"]
    data = {"train": {"data": sample_normal(10, 4, 5), "label": np.arange(10) % 3}}
    job = Job(make_config(data=data, net=net, solver={"type": solver}, train={"ema": 0.5}))
    step = create_train_step(job, {}, ReferenceBackend())
    initial = step.model.weights()
    for _ in range(3):
        step.queue_iterations()
    changed = {name for name, weight in step.model.weights().items() if not np.array_equal(weight, initial[name])}
    assert changed == {"body.stem.lora_A.weight", "body.stem.lora_B.weight"}
    assert all(".lora_" in name or ".running_" in name for name in step.snapshot_state().get_group("net"))


@pytest.mark.parametrize("layers", [TRANSFORMER, CONVOLUTIONS])
def test_onnx_export_includes_the_adapters(layers):
    net = create_adapted_net(layers, {"dropout": 0.5})
    randomize_trained_weights(net)
    leafsolve.Model(net).export("model.onnx")
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": DATA})
    assert_close({"output": actual}, {"output": net.predict(DATA)}, 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_graph_gets_adapters_except_for_its_head():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(20, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    torch.onnx.export(module, (torch.tensor(DATA),), "base.onnx", input_names=["data"], dynamo=False)
    import_onnx(Path("base.onnx"), Path("base"))
    layers = [{"type": "Pretrained", "model": "base", "lora": {"rank": 2}}, "MeanSquaredError"]
    net = leafsolve.Net(layers, {"data": DATA.shape, "label": (2, 3)}, backend=ReferenceBackend())
    assert [name.rpartition(".")[2] for name in list_adapted_names(net)] == ["1"]
    randomize_trained_weights(net)
    net.forward(DATA, np.zeros((2, 3)))
    net.backward()

    a, b = (torch.tensor(net.table.get_arrays()[p.name].numpy()).float().requires_grad_() for p in net.table.trained)
    weight = module[1].weight.detach() + 2 * b @ a
    torch.func.functional_call(module, {"1.weight": weight}, torch.tensor(DATA)).square().mean().backward()
    gradients = {key: net.table.get_gradient(p).numpy() for key, p in zip("ab", net.table.trained, strict=True)}
    assert_close(gradients, {"a": a.grad.numpy(), "b": b.grad.numpy()}, 1e-4)
    leafsolve.Model(net).save("tuned.safetensors")
    merged = merge_adapters(read_model("tuned.safetensors"))
    (name,) = (name for name in merged if name.endswith(".1.weight"))
    np.testing.assert_allclose(merged[name], weight.detach(), atol=1e-6)


def test_init_adds_adapters_to_an_encoder():
    write_bert("BertModel")
    rows = [f"a {word} film {'plot ' * index},{word}\n" for index in range(15) for word in ("great", "awful")]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    overrides = ["data.target=label", "data.text=text", "lora.rank=2"]
    write_initial_config(
        Path("config.yaml"), Path("reviews.csv"), [*overrides, "lora.targets=query"], base_model="model"
    )
    trained = [name for name, parameter in Job("config.yaml").graph.parameters.items() if parameter.is_trained]
    assert [name for name in trained if name.startswith("body.")] == [
        f"body.blocks.self_attn.q_proj.lora_{matrix}.weight" for matrix in "AB"
    ]
    with pytest.raises(InputError, match="name one with --from"):
        write_initial_config(Path("other.yaml"), Path("reviews.csv"), overrides, base_model="none")
