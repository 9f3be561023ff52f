"""Derived gradients match PyTorch and finite differences, and a gradient that cannot be derived is an error."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from leafsolve import InputError, Net, check_layer
from leafsolve.layers import Linear, SoftmaxCrossEntropy
from leafsolve.net.gradcheck import check_graph
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import (
    ReferenceBackend,
    Tensor,
    axes,
    axis,
    detach,
    dot_over,
    max_over,
    mean_over,
    min_over,
    sum_over,
)
from tests.helpers import assert_close, make_layer, make_samples, sample_normal

X, Y = sample_normal(3, 6, 5), sample_normal(3, 6, 4, seed=1)
GATHER_INDICES = np.random.default_rng(0).integers(5, size=(3, 6, 9))


def emit_attention(tape, x, y):
    q, k, v = (tape.reshape(tape.slice(t, 2, 0, 4), (3, 2, 3, 4)) for t in (x, y, y))
    scores = tape.einsum("nhdl,nhdm->nhlm", q, k)
    *_, i, j = indices = axes(scores.shape)
    masked = np.where(j <= i, scores[indices] / math.sqrt(3), -math.inf)
    exponentials = np.exp(masked - detach(max_over([j], masked)))
    weights = tape.tensor(indices, exponentials / sum_over([j], exponentials))
    return tape.reshape(tape.einsum("nhlm,nhdm->nhdl", weights, v), y.shape)


def compute_torch_attention(x, y):
    q, k = (t[..., :4].reshape(3, 2, 3, 4).mT for t in (x, y))
    return F.scaled_dot_product_attention(q, k, k, is_causal=True).mT.reshape(3, 6, 4)


def emit_convolution(tape, x, y):
    """Convolve each sample of x, with stride, dilation and padding, using the same sample of y as the kernel."""
    c, tap = axes(y.shape[1:])
    return tape.map((3, 3), lambda n, i: dot_over([c, tap], x[n, c, 2 * i + 3 * tap - 4], y[n, c, tap]))


def emit_interleaving(tape, x, y):
    result = Tensor((3, 12, 4))
    n, c, i = axes(y.shape)
    tape.store([n, c, i], (result[n, 2 * c, i], x[n, c, i] * y[n, c, i]))
    tape.store([n, c, i], (result[n, 2 * c + 1, i], y[n, c, i]))
    return result


def emit_standardization(tape, x, y):
    *_, i = indices = axes(x.shape)
    centered = x[indices] - mean_over([i], x[indices])
    return tape.tensor(indices, centered / np.sqrt(mean_over([i], centered**2)))


def emit_max_plus_product(tape, x, y):
    c = axis(6)
    return tape.map((3, 5, 4), lambda n, i, j: max_over([c], x[n, c, i] * 0.3 + y[n, c, j]))


def emit_product_of_expressions(tape, x, y):
    c = axis(6)
    return tape.map((3, 5, 4), lambda n, i, j: np.sin(dot_over([c], np.tanh(x[n, c, i]), y[n, c, j] ** 2)))


TORCH_CASES = {
    "attention": (emit_attention, compute_torch_attention),
    "convolution": (
        emit_convolution,
        lambda x, y: F.conv1d(F.pad(x, (4, 5)).reshape(1, 18, -1), y, None, 2, 0, 3, 3)[0],
    ),
    "interleaving": (emit_interleaving, lambda x, y: torch.stack([x[..., :4] * y, y], 2).reshape(3, 12, 4)),
    "standardization": (emit_standardization, lambda x, y: F.layer_norm(x, [5], eps=0)),
    "max-plus product": (emit_max_plus_product, lambda x, y: (0.3 * x[..., None] + y[:, :, None]).amax(1)),
    "product of expressions": (emit_product_of_expressions, lambda x, y: (x.tanh().mT @ y**2).sin()),
    "einsum of three": (
        lambda tape, x, y: tape.einsum("nci,ncj,nkj->nki", x, y, y),
        lambda x, y: torch.einsum("nci,ncj,nkj->nki", x, y, y),
    ),
    "einsum with ellipsis": (lambda tape, x, y: tape.einsum("...i,...j->...", x, y), lambda x, y: x.sum(2) * y.sum(2)),
    "diagonal": (
        lambda tape, x, y: tape.einsum("nii->ni", tape.slice(x, 1, 1)),
        lambda x, y: x[:, 1:].diagonal(dim1=1, dim2=2),
    ),
    "sum": (lambda tape, x, y: tape.sum(x, (1, -1)), lambda x, y: x.sum((1, 2))),
    "mean": (lambda tape, x, y: tape.mean(x, 1, keepdims=True), lambda x, y: x.mean(1, keepdim=True)),
    "max": (lambda tape, x, y: tape.max(x, -1), lambda x, y: x.amax(-1)),
    "min": (lambda tape, x, y: tape.min(x, (1, 2), keepdims=True), lambda x, y: x.amin((1, 2), keepdim=True)),
    "permute": (lambda tape, x, y: tape.permute(x, (0, -1, 1)), lambda x, y: x.mT),
    "slice": (lambda tape, x, y: tape.slice(x, 1, 1, -1, 3), lambda x, y: x[:, 1:-1:3]),
    "flip": (lambda tape, x, y: tape.slice(x, 2, step=-2), lambda x, y: x.flip(2)[..., ::2]),
    "concat": (lambda tape, x, y: tape.concat([y, x, y], -1), lambda x, y: torch.cat([y, x, y], -1)),
    "reshape": (lambda tape, x, y: tape.reshape(x, (3, 5, 2, 3)), lambda x, y: x.reshape(3, 5, 2, 3)),
    "batch axis merged": (
        lambda tape, x, y: tape.reshape(tape.sum(tape.reshape(x, (-1, 5)), 1), (3, 6)),
        lambda x, y: x.sum(2),
    ),
    "gather": (
        lambda tape, x, y: tape.gather(x, 2, Tensor.constant(GATHER_INDICES)),
        lambda x, y: x.gather(2, torch.tensor(GATHER_INDICES)),
    ),
    "single index": (lambda tape, x, y: tape.map((3, 6), lambda n, c: x[n, c, 4]), lambda x, y: x[..., 4]),
    "masks": (
        lambda tape, x, y: tape.map(
            x.shape, lambda n, c, i: x[n, c, i] * ((c == i) + 2 * (c != i + 1) + (c > 2)) + i / 2
        ),
        lambda x, y: (
            x * (torch.eye(6, 5) + 2 * (1 - torch.eye(7, 6)[:6, 1:]) + (torch.arange(6) > 2)[:, None])
            + torch.arange(5) / 2
        ),
    ),
    "roll and repeat": (
        lambda tape, x, y: tape.map(x.shape, lambda n, c, i: x[n, c // 3, (i - 2) % 5] * (c % -4)),
        lambda x, y: x[:, :2].repeat_interleave(3, 1).roll(2, 2) * (torch.arange(6) % -4)[:, None],
    ),
    "ellipsis of lower rank, and a constant": (
        lambda tape, x, y: tape.einsum("...i,...i->...", x, tape.elementwise(np.exp, Tensor.constant(X[0]))),
        lambda x, y: (x * torch.tensor(X[0]).exp()).sum(2),
    ),
    "straight through": (
        lambda tape, x, y: tape.elementwise(lambda x: x + detach(np.floor(x) - x), x),
        lambda x, y: x + (x.floor() - x).detach(),
    ),
    "map, then elementwise": (
        lambda tape, x, y: tape.elementwise(np.tanh, tape.map(x.shape, lambda *indices: 2 * x[indices])),
        lambda x, y: (2 * x).tanh(),
    ),
}


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("name", TORCH_CASES)
def test_derived_gradients_match_pytorch(name, kernels):
    emit, torch_function = TORCH_CASES[name]
    layer = make_layer(emit)
    layer.inputs = ["x", "y"]
    actual, _, upstream = run_layers(open_backend(kernels=kernels), [layer], {"x": X, "y": Y})
    inputs = {key: torch.tensor(array, dtype=torch.float64, requires_grad=True) for key, array in (("x", X), ("y", Y))}
    output = torch_function(*inputs.values())
    output.backward(torch.tensor(upstream))
    gradients = {f"d {key}": x.grad.numpy() for key, x in inputs.items() if x.grad is not None}
    assert_close(actual, {"output": output.detach().numpy(), **gradients}, 2e-5)


def make_random_layer(seed):
    """Return a layer that loads at random indices, which may be reversed, repeated, indirect or out of bounds."""

    def emit(tape, x, weight):
        rng = random.Random(seed)
        loops = axes(rng.choice([1, 2, 3, 5]) for _ in range(4))
        table = Tensor.constant([rng.randrange(-1, 6) for _ in range(6)])

        def sample_index():
            terms = [
                rng.choice([1, 1, 1, 2, 3, -1, -2]) * loop_index
                for loop_index in rng.sample(loops, rng.choice([0, 1, 1, 1, 2, 2, 3]))
            ]
            position = sum(terms, axis(1)) + rng.choice([0, 0, 0, -1, 1, 4])
            return table[position] if rng.random() < 0.1 else position

        def sample_formula(n):
            a = x.at(n, sample_index(), sample_index())
            b = weight.at(sample_index(), sample_index())
            c = x.at(n, sample_index(), sample_index())
            reduced = loops[2:]
            return rng.choice([
                dot_over(reduced, a, b),
                sum_over(reduced, np.sin(a) * b + np.exp(c)),
                np.tanh(dot_over(reduced, a, c)) * mean_over(reduced, b),
                max_over(reduced, a * b + c),
                sum_over(reduced, a * min_over(reduced[1:], b - c)),
            ])  # fmt: skip

        n = axis(x.shape[0])
        return tape.tensor([n, *loops[:2]], sample_formula(n))

    return make_layer(emit, weight=(1 + seed % 6, 3))


@pytest.mark.parametrize("seed", range(120))
def test_random_maps_match_finite_differences(seed):
    assert check_layer(make_random_layer(seed), (2, 5, 6)) < 1e-4


@pytest.mark.parametrize("seed", range(16))
def test_random_map_kernels_match_the_reference_backend(seed):
    layers = [make_random_layer(seed)]
    arrays = {"data": sample_normal(3, 5, 6)}
    backend = open_backend(kernels=["cpu", "gpu"][seed % 2])
    assert_close(run_layers(backend, layers, arrays)[0], run_layers(ReferenceBackend(), layers, arrays)[0], 1e-5)


def test_gradient_check_treats_detached_values_as_constants():
    assert check_layer(make_layer(TORCH_CASES["straight through"][0]), X, Y) < 1e-4


def test_first_of_tied_maxima_receives_the_gradient():
    actual, _, upstream = run_layers(
        open_backend(), [make_layer(lambda tape, x: tape.max(x, 1))], {"data": np.float32([[1, 3, 3]])}
    )
    assert actual["d data"].tolist() == [[0, upstream[0], 0]]


def omit_second_input(tape, a, b):
    y = tape.map(a.shape, lambda *indices: a[indices] * b[indices])
    tape.backward_of(y)(lambda dy: [(a, tape.elementwise(np.multiply, dy, b))])
    return y


def omit_one_path(tape, a, b):
    hidden = tape.elementwise(np.add, a, b)
    y = tape.elementwise(np.add, hidden, b)
    tape.backward_of(y)(lambda dy: [(hidden, dy)])
    return y


def overwrite_output(tape, a, b):
    y = tape.elementwise(np.add, a, b)
    tape.fill(y, lambda *indices: 2 * a[indices])
    return y


def update_in_place(tape, a, b):
    y = tape.elementwise(np.add, a, b)
    tape.fill(y, lambda *indices: y[indices] ** 2)
    return y


def read_between_outputs(tape, a, b):
    y = tape.elementwise(np.add, a, b)
    z = tape.elementwise(np.sin, y)
    other = tape.elementwise(np.cos, a)
    tape.backward_of(y, other)(lambda dy, _: [(a, dy), (b, dy)])
    return z


def modify_index_tensor(tape, a, b):
    index = tape.map(a.shape, lambda n, c: 3 - c, dtype="int32")
    y = tape.map(a.shape, lambda *indices: a[indices[0], index[indices]] + b[indices])
    tape.fill(index, lambda n, c: c)
    return y


def call_host_without_backward(tape, a, b):
    return tape.call_host(lambda a: [a], [a], [a.create_like()])[0]


def build_two_branch_net(layer):
    layer.inputs = ["a", "b"]
    layers = [
        Linear(num_output=4, name="a"),
        Linear(num_output=4, name="b", inputs="data"),
        layer,
        SoftmaxCrossEntropy(),
    ]
    return Net(layers, {"data": (5, 7), "label": (5,)}, backend=ReferenceBackend())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (omit_second_input, r"omits an input or weight of shape \(\d, 4\)"),
        (omit_one_path, "omits an input"),
        (overwrite_output, "overwrites a tensor"),
        (update_in_place, "after reading it"),
        (read_between_outputs, "too late"),
        (modify_index_tensor, "after reading it"),
        (call_host_without_backward, "calls the host"),
    ],
)
def test_missing_gradient_error_names_the_layer(function, message):
    net = build_two_branch_net(make_layer(function))
    with pytest.raises(InputError, match=f"layer it: .*{message}"):
        net.forward(**make_samples(5))
    with pytest.raises(AssertionError, match=message):
        check_layer(make_layer(function), (3, 4), (3, 4))
    assert isinstance(dict(check_graph(net.graph))["it"], AssertionError)


def test_custom_gradient_may_omit_an_input_that_needs_no_gradient():
    layer = make_layer(omit_second_input)
    layer.inputs = ["a", "data"]
    net = Net([Linear(num_output=7, name="a"), layer, SoftmaxCrossEntropy()], {"data": (5, 7), "label": (5,)})
    net.forward(**make_samples(5))
    assert all(error < 1e-4 for _, error in check_graph(net.graph))


def test_custom_gradient_of_a_reshape_before_linear_is_applied():
    def emit_gradient_reversal(tape, x):
        y = tape.reshape(x, (x.shape[0], 30))
        tape.backward_of(y)(lambda dy: [(x, tape.reshape(tape.elementwise(np.negative, dy), x.shape))])
        return y

    head = {"type": "Linear", "name": "head", "num_output": 2}
    actual, baseline = (
        run_layers(ReferenceBackend(), [first, head], {"data": X})[0]
        for first in (make_layer(emit_gradient_reversal), "Flatten")
    )
    np.testing.assert_array_equal(actual["d data"], -baseline["d data"])


def test_backward_of_rejects_the_output_of_another_layer():
    def override_input_gradient(tape, a, b):
        tape.backward_of(a)(lambda dy: [])
        return a

    with pytest.raises(InputError, match=r"test_backward.py:\d+: layer it: .*tensors that this layer computed"):
        build_two_branch_net(make_layer(override_input_gradient))


def test_permutation_before_linear_is_not_skipped():
    net = Net(
        [make_layer(lambda tape, x: tape.permute(x, (0, 2, 1))), Linear(num_output=2, bias=False)], {"data": X.shape}
    )
    weight = net.learnable_weights_data()[0].numpy()
    np.testing.assert_allclose(net.predict(X), X.mT.reshape(3, -1) @ weight.T, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tape, x: tape.einsum("nci", x), "expected an equation like"),
        (lambda tape, x: tape.einsum("nc->n", x), "does not match"),
        (lambda tape, x: tape.einsum("ncc->n", x), "does not match"),
        (lambda tape, x: tape.einsum("nci->nz", x), "each axis of its result"),
        (lambda tape, x: tape.sum(x, 3), "out of bounds"),
        (lambda tape, x: tape.permute(x, (0, 1)), "each axis"),
        (lambda tape, x: tape.slice(x, 1, 4, 2), "selects no elements"),
        (lambda tape, x: tape.reshape(x, (3, 7)), "cannot hold"),
        (lambda tape, x: tape.map((3, 6), lambda n, c: x[n, c, -1]), "write 4 for -1"),
        (
            lambda tape, x: tape.map(x.shape, lambda *indices: tape.mean(x, 1, keepdims=True)[indices]),
            "index it with 0",
        ),
        (lambda tape, x: tape.map(x.shape, lambda n, c, i: x[n, i, c]), "index 5 is out of bounds for axis 2"),
        (lambda tape, x: tape.map((3, 6), lambda n, c: x[n, c, 5]), "index 5 is out of bounds for axis 2"),
        (lambda tape, x: np.exp(x * 2), "use tape.elementwise"),
        (lambda tape, x: tape.backward_of(tape.cast(x, "int32")), "integers have no gradient"),
        (lambda tape, x: tape.cast(x, "float8"), "float8"),
        (lambda tape, x: tape.map(x.shape, lambda n, c, i: 1 if c == i else 0), "neither true nor false"),
    ],
)
def test_errors_report_the_source_line(function, message):
    with pytest.raises(InputError, match=rf"\.py:\d+: layer it: .*{message}"):
        Net([make_layer(function)], {"data": X.shape}, backend=ReferenceBackend())
