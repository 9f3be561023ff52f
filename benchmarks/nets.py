"""The benchmark nets, as lists of layer configs. The PyTorch and JAX nets are built from the same lists."""

from typing import NamedTuple

import numpy as np

RELU = {"type": "ReLU"}
NORM = {"type": "BatchNorm"}
GLOBAL_POOL = {"type": "Pooling", "pool": "average", "global_pooling": True}


class Case(NamedTuple):
    sample: tuple  # the shape of one sample
    batch: int  # the batch size
    solver: str
    layers: list

    @property
    def vocabulary_size(self):
        """The number of distinct tokens, or None if the samples are not tokens."""
        return self.layers[0].get("num_embeddings")

    @property
    def label_shape(self):
        return () if self.layers[-1].get("flatten", True) else self.sample[-1:]

    @property
    def class_count(self):
        return self.layers[-1]["num_output"]

    def data(self, sample_count=None):
        """Return random samples and labels, by default too many for the net to fit while it is timed."""
        rng = np.random.default_rng(0)
        sample_count = sample_count or max(min(2**24 // np.prod(self.sample), 50_000), 4 * self.batch)
        shape = (sample_count, *self.sample)
        if self.vocabulary_size:
            samples = rng.integers(self.vocabulary_size, size=shape)
        else:
            samples = rng.standard_normal(shape, np.float32)
        return samples, rng.integers(self.class_count, size=(sample_count, *self.label_shape))

    def config(self, data, **train):
        """Return a config that trains on `data`, with the options `train`."""
        return {
            "device": "cpu",
            "data": {"train": data, "val": 0, "batch_size": self.batch},
            "net": [*self.layers, {"type": "SoftmaxCrossEntropy"}],
            "solver": {"type": self.solver, "base_lr": 1e-3},
            "train": train,
        }


# Layer constructors, named after the layer or block that they return.


def linear(num_output):
    return {"type": "Linear", "num_output": num_output}


def conv(num_output, kernel_size, pad=0, stride=1, group=1):
    return {
        "type": "Convolution",
        "num_output": num_output,
        "kernel_size": kernel_size,
        "pad": pad,
        "stride": stride,
        "group": group,
    }


def pool(method, kernel_size=2, **options):
    return {"type": "Pooling", "pool": method, "kernel_size": kernel_size, **options}


def dense(*widths):
    return [layer for width in widths for layer in (linear(width), RELU)][:-1]


def residual_stages(widths, depth):
    layers = []
    for stage, width in enumerate(widths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            body = [conv(width, 3, 1, stride), NORM, RELU, conv(width, 3, 1), NORM]
            shortcut = {"shortcut": [conv(width, 1, 0, stride), NORM]} if stride > 1 else {}
            layers += [{"type": "Residual", "layers": body, **shortcut}, RELU]
    return layers


def separable(input_channels, num_output, stride):
    return [conv(input_channels, 3, 1, stride, input_channels), NORM, RELU, conv(num_output, 1), NORM, RELU]


def transformer(vocabulary_size, width, head_count, block_count, causal):
    return [
        {"type": "Embedding", "num_embeddings": vocabulary_size, "num_output": width},
        {"type": "PositionEmbedding"},
        {"type": "Transformer", "num_heads": head_count, "repeat": block_count, "causal": causal},
        {"type": "LayerNorm", "over": "channels"},
    ]


def recurrent(cell_type, num_output, **options):
    return {"type": cell_type, "num_output": num_output, "output": "last", **options}


LENET = [conv(20, 5), pool("max"), conv(50, 5), pool("max"), *dense(500, 10)]

MAIN = {
    "tabular": Case((54,), 32, "Adam", dense(128, 64, 7)),
    "mlp": Case((784,), 128, "Adam", dense(512, 256, 10)),
    "wide": Case((1024,), 256, "Adam", dense(2048, 2048, 100)),
    "lenet": Case((1, 28, 28), 64, "Momentum", LENET),
    "quick": Case((3, 32, 32), 100, "Momentum", [
        conv(32, 5, 2), pool("max"), RELU, conv(32, 5, 2), RELU, pool("average"), conv(64, 5, 2), RELU, pool("average"),
        linear(64), linear(10),
    ]),
    "resnet20": Case((3, 32, 32), 64, "Momentum", [
        conv(16, 3, 1), NORM, RELU, *residual_stages((16, 32, 64), 3), GLOBAL_POOL, linear(10),
    ]),
}  # fmt: skip

OTHERS = {
    "lenet-batch-1": Case((1, 28, 28), 1, "Momentum", LENET),
    "lenet-batch-512": Case((1, 28, 28), 512, "Momentum", LENET),
    "odd-dense": Case((301,), 37, "Adam", dense(211, 97, 13)),
    "odd-conv": Case((3, 45, 37), 19, "Adam", [
        conv(23, 3, 1), RELU, conv(41, 3, 0, 2), RELU, conv(29, 1), RELU, conv(53, 7, 3), RELU,
        pool("max", 3), linear(11),
    ]),
    "depthwise": Case((3, 96, 96), 16, "Momentum", [
        conv(32, 3, 1, 2), NORM, RELU, *separable(32, 64, 1), *separable(64, 128, 2), *separable(128, 128, 1),
        *separable(128, 256, 2), GLOBAL_POOL, linear(10),
    ]),
    "resnet18-224": Case((3, 224, 224), 8, "Momentum", [
        conv(64, 7, 3, 2), NORM, RELU, pool("max", 3, stride=2, pad=1), *residual_stages((64, 128, 256, 512), 2),
        GLOBAL_POOL, linear(1000),
    ]),
}  # fmt: skip

SEQUENCES = {
    "gpt": Case((64,), 12, "Adam", [*transformer(65, 128, 4, 4, True), linear(65) | {"flatten": False}]),
    "lstm": Case((16, 64), 64, "Adam", [recurrent("LSTM", 128), linear(10)]),
    "odd-encoder": Case((45,), 22, "Adam", [*transformer(1003, 72, 3, 2, False), GLOBAL_POOL, linear(5)]),
    "odd-gru": Case((23, 51), 37, "Adam", [recurrent("GRU", 75, bidirectional=True), linear(7)]),
    "gpt-1024": Case((1024,), 2, "Adam", [*transformer(65, 128, 4, 2, True), linear(65) | {"flatten": False}]),
}

PRETRAINED = {  # the architectures of pretrained models, with random weights
    "resnet18": OTHERS["resnet18-224"]._replace(batch=16, solver="Adam"),
    "minilm": Case((64,), 16, "Adam", [*transformer(30522, 384, 12, 6, False), GLOBAL_POOL, linear(2)]),
}

CASES = MAIN | OTHERS | SEQUENCES | PRETRAINED
