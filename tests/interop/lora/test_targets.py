import numpy as np
import pytest

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.storage.model_file import read_model
from tests.interop.lora.models import (
    CONVOLUTIONS,
    FLATTENING,
    TRANSFORMER,
    assert_same_output,
    create_adapted_net,
    create_net,
    list_adapted_names,
)

ATTENTION = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (None, [*ATTENTION, "linear1", "linear2"]),
        ("all-linear", [*ATTENTION, "linear1", "linear2"]),
        (["q_proj", "o_proj", "mlp.down_proj"], [ATTENTION[0], ATTENTION[3], "linear2"]),
        ("c_attn", ATTENTION[:3]),
        ("*_proj", ATTENTION),
    ],
)
def test_targets_select_layers_in_each_block(targets, expected):
    net = create_adapted_net(TRANSFORMER, {"targets": targets})
    assert list_adapted_names(net) == [f"blocks.{index}.{name}" for index in range(2) for name in expected]


@pytest.mark.parametrize(
    ("layers", "targets", "expected"),
    [(CONVOLUTIONS, None, ["stem"]), (FLATTENING, None, ["hidden"]), (TRANSFORMER, "lm_head", ["head"])],
)
def test_targets_outside_blocks(layers, targets, expected):
    assert list_adapted_names(create_adapted_net(layers, {"targets": targets})) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": {"targets": ["q_proj", "v_prj"]}}, "'v_prj' matches no .* mean 'v_proj'"),
        ({"lora": {"targets": "head"}, "until": "blocks"}, "'head' matches no"),
        ({"lr_mult": 0}, "would freeze the adapters"),
        ({"sublayers": {"*.0.linear2": "TanH"}, "lora": {"targets": "linear2"}}, "target blocks.0.linear2|shapes"),
    ],
)
def test_options_without_effect_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        create_adapted_net(TRANSFORMER, **options)


def test_adapters_start_as_in_peft_and_change_no_output():
    net = create_adapted_net(FLATTENING, {"rank": 50})
    weights = leafsolve.Model(net).weights()
    assert weights["body.hidden.lora_A.weight"].shape == (50, 20)
    assert 0.99 < np.abs(weights["body.hidden.lora_A.weight"]).max() * np.sqrt(20) <= 1
    assert not weights["body.hidden.lora_B.weight"].any()
    assert_same_output(net, create_net(FLATTENING))


def test_only_an_explicit_lr_mult_unfreezes_and_a_saved_model_agrees():
    params = {"*": {"decay_mult": 0}, "head.bias": {"lr_mult": 0.5}, "*.lora_B.weight": {"lr_mult": 4}}
    net = create_adapted_net(CONVOLUTIONS, params=params)
    leafsolve.Model(net).save("adapted.safetensors")
    for graph in (net.graph, read_model("adapted.safetensors").graph):
        multipliers = {name: parameter.lr_mult for name, parameter in graph.parameters.items() if parameter.lr_mult}
        assert multipliers == {"body.stem.lora_A.weight": 1, "body.stem.lora_B.weight": 4, "body.head.bias": 0.5}
