"""timm's models, against implementations in PyTorch, since timm needs a torchvision that matches the build of torch."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import leafsolve
from leafsolve import InputError
from tests.helpers import assert_close
from tests.interop.hub.checkpoints import PHOTO
from tests.interop.hub.mutations import convert_directory
from tests.reference import apply_same_padding

CENTRE_CROP = PHOTO.resize((27, 20), Image.BICUBIC).crop((6, 2, 22, 18))  # the offset 5.5 is rounded to even


class Checkpoint(dict):
    """A state dict that creates a random tensor for each name on first use."""

    is_tensorflow = False

    def get_tensor(self, name, *shape):
        if name not in self:
            values = torch.randn(shape, generator=torch.Generator().manual_seed(len(self)))
            self[name] = values.abs() + 0.5 if name.endswith("var") else values * 0.5
        return self[name]

    def apply_convolution(self, module, x, channels, kernel_size=1, stride=1, groups=1, bias=False):
        weight = self.get_tensor(f"{module}.weight", channels, x.shape[1] // groups, kernel_size, kernel_size)
        x = apply_same_padding(x, weight.shape[2:], stride) if self.is_tensorflow else F.pad(x, [kernel_size // 2] * 4)
        return F.conv2d(x, weight, self.get_tensor(f"{module}.bias", channels) if bias else None, stride, groups=groups)

    def apply_conv_norm(self, convolution, norm, x, channels, *options):
        x = self.apply_convolution(convolution, x, channels, *options)
        tensors = [
            self.get_tensor(f"{norm}.{key}", channels) for key in ("running_mean", "running_var", "weight", "bias")
        ]
        return F.batch_norm(x, *tensors, eps=1e-3 if self.is_tensorflow else 1e-5)

    def apply_classifier(self, module, x):
        x = x.mean((2, 3))
        return F.linear(x, self.get_tensor(f"{module}.weight", 3, x.shape[1]), self.get_tensor(f"{module}.bias", 3))

    def write_directory(self, architecture, config=(), **pretrained_cfg):
        pretrained_cfg = {"input_size": [3, 16, 16], "crop_pct": 0.8} | pretrained_cfg
        Path("model").mkdir()
        save_file(dict(self), "model/model.safetensors")
        config = {"architecture": architecture, "num_classes": 3, "pretrained_cfg": pretrained_cfg} | dict(config)
        Path("model/config.json").write_text(json.dumps(config))


def normalize_image(image):
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]


def run_resnet(checkpoint, x, widths=(4, 6), depth=1):
    x = F.max_pool2d(checkpoint.apply_conv_norm("conv1", "bn1", x, widths[0], 7, 2).relu(), 3, 2, 1)
    for stage, width in enumerate(widths, 1):
        for index in range(depth):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = checkpoint.apply_conv_norm(f"{block}.conv1", f"{block}.bn1", x, width, 3, stride).relu()
            y = checkpoint.apply_conv_norm(f"{block}.conv2", f"{block}.bn2", y, width, 3)
            if stride > 1:
                x = checkpoint.apply_conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", x, width, 1, stride)
            x = (x + y).relu()
    return checkpoint.apply_classifier("fc", x)


def run_mobilenet_v3_small(checkpoint, x):
    x = F.hardswish(checkpoint.apply_conv_norm("conv_stem", "bn1", x, 4, 3, 2))
    for stage, stride in enumerate((2, 2, 2, 1, 2)):
        block, activate = f"blocks.{stage}.0", F.relu if stage < 2 else F.hardswish
        y = activate(checkpoint.apply_conv_norm(f"{block}.conv_pw", f"{block}.bn1", x, 6))
        y = activate(checkpoint.apply_conv_norm(f"{block}.conv_dw", f"{block}.bn2", y, 6, 3, stride, 6))
        gate = checkpoint.apply_convolution(f"{block}.se.conv_reduce", y.mean((2, 3), keepdim=True), 2, bias=True)
        y = y * F.hardsigmoid(checkpoint.apply_convolution(f"{block}.se.conv_expand", gate.relu(), 6, bias=True))
        y = checkpoint.apply_conv_norm(f"{block}.conv_pwl", f"{block}.bn3", y, 4)
        x = x + y if stride == 1 else y
    x = F.hardswish(checkpoint.apply_conv_norm("blocks.5.0.conv", "blocks.5.0.bn1", x, 8)).mean((2, 3), keepdim=True)
    return checkpoint.apply_classifier(
        "classifier", F.hardswish(checkpoint.apply_convolution("conv_head", x, 5, bias=True))
    )


@pytest.mark.parametrize(
    ("architecture", "run_reference", "image", "pretrained_cfg"),
    [
        ("resnet18", run_resnet, CENTRE_CROP, {}),
        (
            "resnet18",
            run_resnet,
            PHOTO.resize((15, 20), Image.BILINEAR).crop((2, 2, 14, 18)),
            {"input_size": [3, 16, 12], "crop_mode": "squash", "interpolation": "bilinear"},
        ),
        ("mobilenetv3_small_100", run_mobilenet_v3_small, CENTRE_CROP, {}),
        ("tf_mobilenetv3_small_100", run_mobilenet_v3_small, CENTRE_CROP, {}),
    ],
)
def test_output_matches_pytorch(architecture, run_reference, image, pretrained_cfg):
    checkpoint = Checkpoint()
    checkpoint.is_tensorflow = architecture.startswith("tf_")
    expected = run_reference(checkpoint, normalize_image(image))
    checkpoint.write_directory(architecture, {"model_args": {"global_pool": "avg"}}, **pretrained_cfg)
    assert_close({"y": convert_directory("model").predict([PHOTO])}, {"y": expected.numpy()}, 1e-5)


@pytest.mark.parametrize(
    ("key", "config", "pretrained_cfg"),
    [
        ("model_args.output_stride", {"model_args": {"output_stride": 8}}, {}),
        ("model_args.img_size", {"model_args": {"img_size": 32}}, {}),
        ("global_pool", {"global_pool": "max"}, {}),
        ("num_classes", {"num_classes": 4}, {}),
        ("pretrained_cfg.crop_mode", {}, {"crop_mode": "border"}),
        ("pretrained_cfg.input_size", {}, {"input_size": [3, 16, 12]}),
        ("pretrained_cfg.label_offset", {}, {"label_offset": 1}),
        ("pretrained_cfg.later_key", {}, {"later_key": 1}),
    ],
)
def test_unsupported_setting_is_rejected_by_name(key, config, pretrained_cfg):
    checkpoint = Checkpoint()
    run_resnet(checkpoint, normalize_image(CENTRE_CROP))
    checkpoint.write_directory("resnet18", config, **pretrained_cfg)
    with pytest.raises(InputError, match=f"config.json:{key}"):
        convert_directory("model")


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") != "0", reason="needs the hub")
def test_the_real_resnet18_matches_pytorch():
    checkpoint = Checkpoint(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    x = normalize_image(PHOTO.resize((323, 235), Image.BICUBIC).crop((50, 6, 274, 230)))
    expected = run_resnet(checkpoint, x, (64, 128, 256, 512), depth=2)
    model = leafsolve.load(leafsolve.import_hub("timm/resnet18.a1_in1k", "out"))
    assert_close({"y": model.predict([PHOTO])}, {"y": expected.numpy()}, 1e-4)
    assert model.classes[0].startswith("tench")
