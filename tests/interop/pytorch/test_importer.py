"""PyTorch modules, imported, trained and loaded back."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import Adam
from leafsolve.storage.model_file import read_model
from tests.helpers import assert_close, load_reference_model


class Tagger(nn.Module):
    """Has what an exporter folds, transposes, reorders or duplicates."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.module = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.add = nn.Parameter(torch.zeros(7))  # also the name of a value in the exporter's graph
        self.frozen = nn.Parameter(torch.rand(7), requires_grad=False)
        self.detached = nn.Parameter(torch.rand(7))
        self.register_buffer("scale", torch.rand(7))

    def forward(self, tokens, mask, position=-1):
        x = self.module(self.embedding(tokens).transpose(1, 2)).transpose(1, 2) * mask[..., None]
        return self.head(self.lstm(x)[0])[:, position] * self.scale + self.add + self.frozen * self.detached.detach()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x, *, offset, cache=None):
        return {"sum": self.linear(x).sum(1) + offset, "rest": [self.linear(x), cache]}


class Double(torch.autograd.Function):
    """Its forward pass runs with gradients disabled, and yet propagates them."""

    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class StoppedGradients(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, padding_idx=-2, _weight=torch.randn(5, 4))
        self.linear = nn.Linear(4, 4)

    def forward(self, tokens):
        x = self.embedding(tokens)
        with torch.no_grad():
            gate = self.linear(x).sigmoid()
        y = Double.apply(self.linear(x)) * gate * self.linear.bias.data + x @ self.linear.weight.detach()
        return (y + (y.tanh() - y).detach()).softmax(1)[:, 0]


def create_tagger_inputs(sample_count):
    return {"tokens": torch.randint(7, (sample_count, 3)), "mask": torch.rand(sample_count, 3)}


@pytest.mark.thorough
def test_trained_weights_load_back():
    torch.manual_seed(0)
    module = Tagger()
    module.module[2].eval()
    initial_state = copy.deepcopy(module.state_dict())
    path = leafsolve.import_torch(module, (*create_tagger_inputs(2).values(), -1), "imported")
    assert [submodule.training for submodule in module.module] == [True, True, False]
    torch.testing.assert_close(module.state_dict(), initial_state, rtol=0, atol=0)

    inputs = create_tagger_inputs(8)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    layers = [*read_model(path).graph.layers, {"type": "SoftmaxCrossEntropy"}]
    shapes = {"tokens": (8, 3), "mask": (8, 3), "label": (8,)}
    net, solver = Net(layers, shapes, backend=ReferenceBackend(), weights=path), Adam(base_lr=0.05)
    solver.init(net)
    for iteration in range(2):
        net.forward(**arrays, label=np.arange(8) % 7)
        net.backward()
        solver.compute_update(net, iteration)
    model = Model(net)
    model.save("trained.safetensors")
    leafsolve.load_into_torch(module, "trained.safetensors")
    np.testing.assert_allclose(module.eval()(**inputs).detach(), model.predict(arrays), rtol=1e-4, atol=1e-5)
    unchanged = {name for name, tensor in module.state_dict().items() if torch.equal(tensor, initial_state[name])}
    assert unchanged - {"module.0.bias"} == {"detached", "frozen", "scale", "module.1.num_batches_tracked"}
    assert module.head.weight is module.embedding.weight


@pytest.mark.thorough
def test_stopped_gradients_match_pytorch():
    torch.manual_seed(0)
    module, tokens, labels = StoppedGradients(), torch.arange(12).reshape(4, 3) % 5, torch.arange(4)
    with torch.no_grad():
        path = leafsolve.import_torch(module, tokens, "imported")
    layers = [*read_model(path).graph.layers, {"type": "SoftmaxCrossEntropy"}]
    net = Net(layers, {"data": (4, 3), "label": (4,)}, backend=ReferenceBackend(), weights=path)
    net.forward(data=tokens.numpy(), label=labels.numpy())
    net.backward()
    nn.functional.cross_entropy(module(tokens), labels).backward()
    gradients = zip(net.learnable_weights_names(), net.learnable_weights_gradients(), strict=True)
    expected = {f"graph.{name}": parameter.grad.numpy() for name, parameter in module.named_parameters()}
    assert_close({name: gradient.numpy() for name, gradient in gradients}, expected, 1e-5)


def test_keyword_inputs_nested_outputs_and_dynamic_axes():
    module = TwoHeads()
    example = {"x": np.ones((2, 4, 3), np.float32), "offset": torch.ones(2, 2), "cache": None}
    with pytest.raises(InputError, match="dynamic_axes should be from 1 to 2"):
        leafsolve.import_torch(module, example, "imported", dynamic_axes=[3])
    model = load_reference_model(leafsolve.import_torch(module, example, "imported", dynamic_axes=[1]))
    x, offset = torch.randn(3, 5, 3), torch.randn(3, 2)
    expected, actual = module(x, offset=offset), model.outputs({"x": x.numpy(), "offset": offset.numpy()})
    assert list(actual) == ["sum", "rest_0"]
    np.testing.assert_allclose(actual["sum"], expected["sum"].detach(), atol=1e-5)
    np.testing.assert_allclose(actual["rest_0"], expected["rest"][0].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.ones(2, 5), "PyTorch cannot export it .* shapes cannot be multiplied"),
        ((torch.ones(2, 3), torch.ones(3)), "axis 0 of each tensor"),
        ([1.0, 2.0, 3.0], "example_input has no tensor"),
    ],
)
def test_invalid_example_is_rejected(example, message):
    module = nn.Linear(3, 2)
    with pytest.raises(InputError, match=message):
        leafsolve.import_torch(module, example, "imported")
    assert module.training
