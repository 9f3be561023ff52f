"""The image architectures of transformers give its outputs, whatever their config."""

import numpy as np
import pytest
import torch
import transformers

import leafsolve
from leafsolve import InputError
from leafsolve.interop.pretrained import Pretrained
from leafsolve.ops import ReferenceBackend
from tests.helpers import assert_close
from tests.interop.hub.checkpoints import PHOTO, create_model, load_model, update_json
from tests.interop.hub.mutations import convert_directory

ENCODER = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
OPTIONS = {
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]},
    "ConvNext": {"hidden_sizes": [4, 6], "depths": [2, 1], "num_stages": 2},
    "MobileNetV2": {"depth_multiplier": 0.05, "depth_divisible_by": 2, "min_depth": 2, "finegrained_output": False},
    "ViT": ENCODER | {"intermediate_size": 12, "image_size": 16},
    "Dinov2": ENCODER | {"image_size": 28},
}


def write_model(family, head="ForImageClassification", size=(16, 16), **options):
    model = create_model(family + head, **OPTIONS[family] | options, num_labels=3)
    if family == "MobileNetV2":  # with random statistics, the output of so deep a net would not depend on the image
        for name, tensor in model.state_dict().items():
            if "normalization" in name and name.endswith(("weight", "bias")):
                tensor.fill_(1)
        model.train()(torch.randn((8, 3, 32, 32), generator=torch.Generator().manual_seed(0)) * 0.3)
    model.save_pretrained("model")
    update_json("model/preprocessor_config.json", image_processor_type="ViTImageProcessor", size=size)


def run_transformers(directory="model"):
    processor = transformers.ViTImageProcessorPil.from_pretrained(directory)
    output = load_model(directory)(**processor(PHOTO, return_tensors="pt"))
    return (output.logits if "logits" in output else output.pooler_output.flatten(1)).numpy()


def predict_photo(model):
    return model.predict([PHOTO])


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Dinov2", "Model", {"size": (35, 22)}),
        ("Dinov2", "Model", {"size": (28, 28), "num_hidden_layers": 1, "qkv_bias": False, "use_mask_token": False}),
        ("Dinov2", "ForImageClassification", {}),
        ("ConvNext", "Model", {"layer_scale_init_value": 0.0, "hidden_act": "relu", "layer_norm_eps": 0.5}),
        ("ConvNext", "ForImageClassification", {"size": (35, 22)}),
        ("MobileNetV2", "ForImageClassification", {"size": (35, 22)}),
        ("MobileNetV2", "Model", {"output_stride": 8, "first_layer_is_expansion": False, "tf_padding": False}),
        ("ResNet", "Model", {"layer_type": "basic", "downsample_in_first_stage": True}),
    ],
)
def test_output_matches_transformers(family, head, options):
    write_model(family, head, **options)
    actual, flipped = convert_directory("model").predict([PHOTO, PHOTO.rotate(180)])
    assert_close({"y": actual[None]}, {"y": run_transformers()}, 1e-4)
    assert np.abs(actual - flipped).max() > 1e-3 * np.abs(actual).max()  # or else the comparison would be vacuous


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ResNet", {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
        ("ViT", {"num_attention_heads": 4, "layer_norm_eps": 0.5, "hidden_act": "gelu_new"}),
        ("Dinov2", {"num_attention_heads": 4, "layer_norm_eps": 0.5, "hidden_act": "relu", "layerscale_value": 2.0}),
    ],
)
def test_keys_that_the_tensors_do_not_show_are_applied(family, changes):
    write_model(family)
    update_json("model/config.json", **changes)
    assert_close({"y": predict_photo(convert_directory("model"))}, {"y": run_transformers()}, 1e-5)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("Dinov2", "use_swiglu_ffn", True),
        ("Dinov2", "num_register_tokens", 4),
        ("Dinov2", "architectures", ["Dinov2ForSemanticSegmentation"]),
        ("ViT", "qkv_bias", False),
        ("ResNet", "hidden_act", "gelu"),
        ("ConvNext", "key_of_a_later_release", 1),
    ],
)
def test_unsupported_key_is_rejected_by_name(family, key, value):
    write_model(family)
    update_json("model/config.json", **{key: value})
    with pytest.raises(InputError, match=key):
        convert_directory("model")


def test_dinov2_interpolates_its_positions_again_for_another_image_size():
    write_model("Dinov2", "Model")
    x = np.random.default_rng(0).standard_normal((1, 3, 24, 12), np.float32)
    net = leafsolve.Net([Pretrained(model="model")], {"data": x.shape}, backend=ReferenceBackend())
    expected = load_model()(torch.tensor(x)).pooler_output.numpy()
    assert_close({"y": leafsolve.Model(net).predict(x)}, {"y": expected}, 1e-5)


def test_vit_rejects_a_smaller_image():
    write_model("ViT")
    with pytest.raises(InputError, match="sequence"):
        leafsolve.Net([Pretrained(model="model")], {"data": (1, 3, 8, 8)}, backend=ReferenceBackend())
