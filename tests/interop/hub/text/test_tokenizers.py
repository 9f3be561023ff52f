"""Tokenizer settings, against the token IDs of transformers."""

import json
from pathlib import Path

import pytest
import transformers

from leafsolve import InputError
from leafsolve.interop.hub.importer import convert_repository
from leafsolve.interop.hub.repository import Repository
from tests.interop.hub.text.models import PAIRS, TEXTS, update_json, write_model

SAMPLES = [*TEXTS, *PAIRS, "a <user> <USER> cat<extra>"]
SETTINGS = [
    {},
    {"do_lower_case": True},
    {"do_lower_case": True, "strip_accents": False},
    {"strip_accents": True, "tokenize_chinese_chars": False},
    {"add_prefix_space": True, "model_max_length": 9, "truncation_side": "left"},
    {"add_prefix_space": False, "split_special_tokens": True},
    {"extra_special_tokens": ["<extra>"], "sep_token": ".", "eos_token": ","},
    {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True},
]


def assert_same_tokens():
    encoder = convert_repository(Repository("model")).model.preprocessing.inputs.text
    arrays = encoder.encode_padded(SAMPLES, "data", "samples")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    for index, sample in enumerate(SAMPLES):
        expected, length = tokenizer([sample], truncation=True), arrays["data.length"][index]
        assert arrays["data"][[index]][0, :length].tolist() == expected["input_ids"][0], sample
        segments = [arrays["data.segments"][[index]][0, :length].tolist()] if encoder.segments else None
        assert segments == expected.get("token_type_ids"), sample


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_settings_are_applied(model_type):
    write_model(model_type)
    path = Path("model/tokenizer_config.json")
    original = json.loads(path.read_text())
    for settings in SETTINGS:
        path.write_text(json.dumps(original | settings))
        assert_same_tokens()


def test_files_of_earlier_versions_are_applied():
    _, tokenizer = write_model("bert")
    vocabulary = tokenizer.get_vocab()
    Path("model/tokenizer.json").unlink()
    Path("model/vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8")
    Path("model/tokenizer_config.json").write_text(json.dumps({"max_len": 12}))
    update_json("added_tokens.json", **{"<user>": len(vocabulary)})
    update_json("special_tokens_map.json", additional_special_tokens=["<extra>"])
    assert_same_tokens()


@pytest.mark.parametrize("settings", [{"tokenizer_class": "BertJapaneseTokenizer"}, {"future_key": 1}])
def test_unknown_settings_are_rejected(settings):
    write_model("bert")
    update_json("tokenizer_config.json", **settings)
    with pytest.raises(InputError, match=f"tokenizer_config.json:{next(iter(settings))}"):
        convert_repository(Repository("model"))
