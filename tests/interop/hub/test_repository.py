"""Each key, file and tensor is applied, has no effect, or is rejected by a name that `ignore` accepts."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import leafsolve
from leafsolve import InputError
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.interop.hub.checkpoints import run_text_model, update_json, write_bert
from tests.interop.hub.mutations import convert_directory

UNSUPPORTED_ITEMS = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json:auto_map",
    "config.json:new_key",
    "config.json:quantization_config",
    "config.json:sentence_transformers.new_key",
    "tensor:bert.pooler.extra*.weight",
]


def add_tensors(tensors):
    save_file(load_file("model/model.safetensors") | tensors, "model/model.safetensors")


def add_unsupported_items():
    quantization = {"quant_method": "gptq"}
    update_json("model/config.json", new_key=1, auto_map={"AutoModel": "a.B"}, quantization_config=quantization)
    update_json("model/config.json", sentence_transformers={"new_key": 1})
    update_json("model/adapter_config.json", r=8)
    save_file({"lora_A": np.ones(1)}, "model/adapter_model.safetensors")
    add_tensors({f"bert.pooler.extra{index}.weight": np.ones(1) for index in range(2)})


def test_one_error_lists_all_items_and_ignore_accepts_their_names():
    write_bert()
    expected = run_text_model(["a film"])
    add_unsupported_items()
    with pytest.raises(InputError, match="pass --ignore") as error:
        leafsolve.import_hub("model", "out")
    assert sorted(re.findall(r"^  (\S+)", str(error.value), re.MULTILINE)) == UNSUPPORTED_ITEMS
    assert not Path("out").exists()
    np.testing.assert_allclose(convert_directory("model", UNSUPPORTED_ITEMS).predict(["a film"]), expected, atol=1e-5)
    with pytest.raises(InputError, match="nothing to ignore that matches 'misspelled'"):
        leafsolve.import_hub("model", "out", ignore=[*UNSUPPORTED_ITEMS, "misspelled"])


def test_init_writes_the_ignored_items_to_the_pretrained_layer():
    write_bert()
    add_unsupported_items()
    texts = [f"a {word} film{', plot' * index}" for index in range(20) for word in ("great", "awful")]
    pd.DataFrame({"review": texts, "label": ["yes", "no"] * 20}).to_csv("t.csv", index=False)
    write_initial_config(Path("c.yaml"), Path("t.csv"), base_model="model", ignore=UNSUPPORTED_ITEMS)
    assert Job("c.yaml").config.net[0].ignore == UNSUPPORTED_ITEMS
    with pytest.raises(InputError, match="--ignore applies to the model that --from names"):
        write_initial_config(Path("d.yaml"), Path("t.csv"), ignore=["review"])


def test_files_and_keys_of_training_and_of_older_versions_have_no_effect():
    write_bert()
    expected = run_text_model(["a film"])
    for name in ("README.md", ".gitattributes", "training_args.bin", "all_results.json", "checkpoint-9/config.json"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("{}")
    legacy_values = {"output_past": True, "pruned_heads": {}, "num_beams": 1, "repetition_penalty": 1.0, "prefix": None}
    update_json("model/config.json", **legacy_values, _num_labels=2, torchscript=False, finetuning_task="sst-2")
    np.testing.assert_allclose(convert_directory("model").predict(["a film"]), expected, atol=1e-5)


@pytest.mark.parametrize("path", ["../private", "/private", r"..\private", "1_Pooling/../../private", "C:private"])
def test_paths_stay_inside_the_directory(path):
    write_bert("BertModel")
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    modules.append({"type": "sentence_transformers.models.Pooling", "path": path})
    Path("model/modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="outside the model's directory"):
        convert_directory("model")

    os.remove("model/modules.json")
    os.remove("model/model.safetensors")
    update_json("model/model.safetensors.index.json", weight_map={"a": f"{path}/model.safetensors"})
    with pytest.raises(InputError, match="outside the model's directory"):
        convert_directory("model")


def test_quantized_tensor_is_rejected():
    write_bert()
    add_tensors({"classifier.weight": np.ones((2, 8), np.int8)})
    with pytest.raises(InputError, match=r"classifier\.weight of dtype int8"):
        convert_directory("model")


def test_pickled_weights_are_rejected():
    write_bert()
    os.rename("model/model.safetensors", "model/pytorch_model.bin")
    with pytest.raises(InputError, match=r"safetensors\.torch\.save_file"):
        leafsolve.import_hub("model", "out")
    assert not Path("out").exists()
    with pytest.raises(InputError, match="is a pickle"):
        leafsolve.load("model/pytorch_model.bin")
