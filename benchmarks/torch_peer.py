"""Measurements of the benchmark nets in PyTorch. A `mode` is "eager", "channels_last" or "compiled"."""

import itertools
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.harness import get_peak_memory_mib, time_calls
from benchmarks.nets import CASES
from tests.reference import build_torch_sequential


def convert_layout(tensor, mode):
    """Return `tensor` in the memory format for `mode`. Sequences are always channels-last, as their layers expect."""
    if tensor.dim() == 3:
        return tensor.mT.contiguous().mT
    return tensor.contiguous(memory_format=torch.channels_last) if mode != "eager" and tensor.dim() == 4 else tensor


class TransformerBlock(nn.Module):
    """The usual fast implementation: channels last, one input projection, and fused attention."""

    def __init__(self, width, head_count, causal):
        super().__init__()
        self.head_count = head_count
        self.causal = causal
        self.in_proj = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out_proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        qkv = (part.unflatten(2, (self.head_count, -1)).transpose(1, 2) for part in self.in_proj(x).chunk(3, 2))
        x = x + self.out_proj(F.scaled_dot_product_attention(*qkv, is_causal=self.causal).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, case):
        super().__init__()
        width = case.layers[0]["num_output"]
        options = case.layers[2]
        self.has_pooling = not case.label_shape
        self.token_embedding = nn.Embedding(case.vocabulary_size, width)
        self.position_embedding = nn.Parameter(torch.zeros(*case.sample, width))
        blocks = (TransformerBlock(width, options["num_heads"], options["causal"]) for _ in range(options["repeat"]))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, case.class_count)

    def forward(self, tokens):
        x = self.body(self.token_embedding(tokens) + self.position_embedding)
        return self.head(x.mean(1) if self.has_pooling else x.flatten(0, 1))


def build_net(case, mode):
    net = Transformer(case) if case.vocabulary_size else build_torch_sequential(case.layers, (case.batch, *case.sample))
    for module in net.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True
    net = net if mode == "eager" else net.to(memory_format=torch.channels_last)
    return torch.compile(net) if mode == "compiled" else net


def create_train_step(case, mode, device="cpu", precision="float32"):
    """Return a function that trains on one batch, with a fused optimizer."""
    net = build_net(case, mode).to(device)
    if case.solver == "Adam":
        optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True, capturable=device == "cuda")
    else:
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, fused=True, momentum=0.9)
    autocast = partial(torch.autocast, device, torch.bfloat16, cache_enabled=False)

    def run_step(samples, labels):
        optimizer.zero_grad()
        with autocast() if precision == "bfloat16" else nullcontext():
            loss = F.cross_entropy(net(samples), labels.flatten())
        loss.backward()
        optimizer.step()

    return run_step


def capture_cuda_graph(run_step, *batch):
    """Capture `run_step` after a warm-up on a side stream. Return a function that replays it on a copy of a batch."""
    static_inputs = [tensor.clone() for tensor in batch]
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run_step(*static_inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        run_step(*static_inputs)

    def replay_graph(*batch):
        for static_input, tensor in zip(static_inputs, batch, strict=True):
            static_input.copy_(tensor)
        graph.replay()

    return replay_graph


def time_step(name, mode, device="cpu", precision="float32", use_cuda_graph=False, budget_seconds=2.0):
    """Return the seconds per step, on batches that are already on the device and in their memory format."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "mixed"
    torch.backends.cudnn.benchmark = True
    case = CASES[name]
    samples, labels = (torch.from_numpy(array).to(device) for array in case.data())
    all_batches = list(zip(convert_layout(samples, mode).split(case.batch), labels.split(case.batch), strict=True))
    batches = itertools.cycle(all_batches[:-1])  # the last may be incomplete
    run_step = create_train_step(case, mode, device, precision)
    if use_cuda_graph:
        run_step = capture_cuda_graph(run_step, *next(batches))
    return time_calls(lambda: run_step(*next(batches)), getattr(torch, device).synchronize, budget_seconds)


def time_prediction(name, sample_count):
    """Return the seconds to predict `sample_count` samples, at the faster of two batch sizes."""
    case = CASES[name]
    net = build_net(case, "channels_last").eval()
    samples = convert_layout(torch.from_numpy(case.data()[0][:sample_count]), "channels_last")

    def time_batches(batch_size):
        batches = samples.split(batch_size)
        return time_calls(lambda: list(map(net, batches)))

    with torch.inference_mode():
        return min(map(time_batches, {min(sample_count, batch_size) for batch_size in (64, 256)}))


def run_first_step(name, mode):
    case = CASES[name]
    run_step = create_train_step(case, mode)
    run_step(convert_layout(torch.zeros(case.batch, *case.sample), mode), torch.zeros(case.batch, dtype=torch.long))


def measure_peak_memory(name):
    case = CASES[name]
    samples, labels = map(torch.from_numpy, case.data(case.batch))
    run_step = create_train_step(case, "channels_last")
    for _ in range(20):
        run_step(convert_layout(samples, "channels_last"), labels)
    return get_peak_memory_mib()


def train_to_accuracy(target_accuracy, val_interval):
    """Return the iterations that LeNet needs on Fashion-MNIST, with the hyperparameters of configs/lenet.yaml."""
    from leafsolve.data.arrays.named import read_named_dataset

    (images, labels), (test_images, test_labels) = (
        (torch.tensor(dataset.arrays["data"]) / 255, torch.tensor(dataset.arrays["label"]).long())
        for dataset in read_named_dataset("fashion-mnist")
    )
    torch.manual_seed(0)
    net = build_net(CASES["lenet"], "channels_last")
    weights = [parameter for parameter in net.parameters() if parameter.dim() > 1]
    biases = [parameter for parameter in net.parameters() if parameter.dim() == 1]
    for weight, bias in zip(weights, biases, strict=True):
        nn.init.kaiming_uniform_(weight, nonlinearity="linear")
        nn.init.zeros_(bias)
    optimizer = torch.optim.SGD(
        [{"params": weights}, {"params": biases, "lr": 0.02}], 0.01, 0.9, weight_decay=5e-4, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: (1 + 1e-4 * i) ** -0.75)

    @torch.inference_mode()
    def compute_accuracy():
        logits = torch.cat([net(batch) for batch in test_images.split(256)])
        return (logits.argmax(1) == test_labels).float().mean()

    sample_order = torch.cat([torch.randperm(len(images)) for _ in range(20)])
    for iteration, indices in enumerate(sample_order.split(64), 1):
        optimizer.zero_grad()
        F.cross_entropy(net(images[indices]), labels[indices]).backward()
        optimizer.step()
        scheduler.step()
        if iteration % val_interval == 0 and compute_accuracy() >= target_accuracy:
            return iteration


class ChannelsFirst(nn.Module):
    """Returns the logits of a language model as (N, classes, L), as the loss layers take them."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return self.net(tokens).unflatten(0, tokens.shape).transpose(1, 2)


def export_net(name, exporter, onnx_path):
    """Export the net to `onnx_path`. TorchScript's opset 14 spells out LayerNorm and GELU, as well as attention."""
    case = CASES[name]
    net = build_net(case, "eager")
    for tensor in filter(torch.is_floating_point, net.state_dict().values()):
        tensor += 0.01 * torch.rand_like(tensor)  # the exporters merge equal tensors
    options = {"dynamic_shapes": ({0: "batch"},), "verbose": False}
    if exporter == "TorchScript":
        options = {"dynamo": False, "opset_version": 14, "input_names": ["data"], "dynamic_axes": {"data": [0]}}
        options["do_constant_folding"] = bool(case.vocabulary_size)  # it would remove BatchNorm
    module = ChannelsFirst(net) if case.label_shape else net
    torch.onnx.export(module.eval(), (torch.from_numpy(case.data(2)[0]),), onnx_path, **options)
