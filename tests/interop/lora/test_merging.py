import pytest

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.interop.lora.merging import merge_adapters
from leafsolve.storage.model_file import read_model
from tests.interop.lora.models import (
    CONVOLUTIONS,
    FLATTENING,
    SIAMESE,
    TRANSFORMER,
    assert_same_output,
    create_adapted_net,
    create_net,
    randomize_trained_weights,
)


def merge_net(net, layers, prefix="body."):
    """Return the net of `layers` with the merged weights of `net`, which is saved as `adapted.safetensors`."""
    leafsolve.Model(net).save("adapted.safetensors")
    weights = merge_adapters(read_model("adapted.safetensors"))
    return create_net(layers, {name.removeprefix(prefix): weight for name, weight in weights.items()})


@pytest.mark.parametrize("layers", [TRANSFORMER, CONVOLUTIONS, FLATTENING, SIAMESE])
def test_merged_weights_give_the_same_output(layers):
    net = create_adapted_net(layers, {"rank": 3, "alpha": 5, "dropout": 0.5})
    randomize_trained_weights(net)
    assert_same_output(merge_net(net, layers), net)


def test_a_model_with_adapters_is_frozen_with_them_and_gets_new_ones():
    first = create_adapted_net(TRANSFORMER, {"rank": 3, "targets": ["q_proj", "linear1"]})
    randomize_trained_weights(first)
    leafsolve.Model(first).save("first.safetensors")
    pretrained = {"type": "Pretrained", "model": "first.safetensors"}
    assert len(create_net([pretrained]).table.trained) == len(first.table.trained)

    second = create_net([pretrained | {"lora": {"rank": 2, "alpha": 1, "targets": "*.0.*.[qv]_proj"}}])
    assert_same_output(second, first)
    names = [parameter.name.partition("self_attn.")[2] for parameter in second.table.trained]
    assert names == [f"{prefix}_{matrix}.weight" for prefix in ("q_proj.lora2", "v_proj.lora") for matrix in "AB"]
    randomize_trained_weights(second)
    assert_same_output(merge_net(second, TRANSFORMER, "body.body."), second)


@pytest.mark.parametrize("target", ["first", "second"])
def test_a_weight_that_is_shared_without_its_adapter_cannot_be_merged(target):
    with pytest.raises(InputError, match="shares that weight without them"):
        merge_net(create_adapted_net(SIAMESE, {"targets": target}), SIAMESE)
