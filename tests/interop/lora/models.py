"""Small saved models, and nets that adapt them on the reference backend."""

import numpy as np

import leafsolve
from leafsolve.interop.pretrained import Pretrained
from leafsolve.ops import ReferenceBackend
from tests.helpers import sample_normal

TRANSFORMER = [
    {"type": "Transformer", "name": "blocks", "num_heads": 2, "hidden": 6, "repeat": 2},
    {"type": "Linear", "name": "head", "num_output": 3},
]
CONVOLUTIONS = [
    {"type": "Convolution", "name": "stem", "num_output": 4, "kernel_size": 2, "stride": 2, "pad": 1, "dilation": 2},
    {"type": "BatchNorm", "name": "norm"},
    {"type": "Convolution", "name": "depthwise", "num_output": 4, "kernel_size": 1, "group": 4},
    {"type": "Linear", "name": "head", "num_output": 3},
]
FLATTENING = [{"type": "Linear", "name": "hidden", "num_output": 5, "lr_mult": 0}, TRANSFORMER[1]]
SIAMESE = [
    {"type": "Linear", "name": "first", "num_output": 4, "flatten": False},
    {"type": "Linear", "name": "second", "num_output": 4, "flatten": False, "share": "first"},
    TRANSFORMER[1],
]
DATA = sample_normal(2, 4, 5)


def create_net(layers, weights=None):
    return leafsolve.Net(layers, {"data": DATA.shape}, backend=ReferenceBackend(), weights=weights)


def create_adapted_net(layers, lora=None, **options):
    """Save a model of `layers`, and return a net that adapts it."""
    leafsolve.Model(create_net(layers)).save("base.safetensors")
    return create_net([Pretrained(model="base.safetensors", lora=lora or {}, **options)])


def randomize_trained_weights(net):
    for seed, parameter in enumerate(net.table.trained):
        net.table.get_arrays()[parameter.name].assign(0.3 * sample_normal(*parameter.shape, seed=seed))


def list_adapted_names(net):
    names = [parameter.name for parameter in net.table.trained if parameter.name.endswith(".lora_A.weight")]
    return [name.removeprefix("body.").removesuffix(".lora_A.weight") for name in names]


def assert_same_output(actual_net, expected_net):
    np.testing.assert_allclose(actual_net.predict(DATA), expected_net.predict(DATA), atol=2e-5)
