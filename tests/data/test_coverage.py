"""No run starts with a tokenizer that loses its text."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from leafsolve import InputError
from leafsolve.data.sequences.coverage import measure_coverage
from leafsolve.data.sequences.text import MAX_WORD_LENGTH, train_tokenizer
from leafsolve.model.model import Model
from leafsolve.net.net import Net
from leafsolve.ops import ReferenceBackend
from leafsolve.tools.init import default_models
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job

CHINESE = "这部电影的情节非常精彩演员表现也好"


def create_word_piece():
    pieces = ["[UNK]", *"abc", *(f"##{letter}" for letter in "abc")]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


@pytest.mark.parametrize(
    ("texts", "unknown_fraction", "stripped_fraction"),
    [(["abc cab", "", " "], 0, 0), (["ab กขคงจฉ"], 0.75, 0), (["abc", "电影"], 0.5, 0), (["ábçà"], 0, 0.75)],
)
def test_coverage_counts_characters(texts, unknown_fraction, stripped_fraction):
    assert measure_coverage(create_word_piece(), texts)[:2] == (unknown_fraction, stripped_fraction)


def test_split_fraction_counts_words_outside_of_tags_and_urls():
    assert measure_coverage(create_word_piece(), ["a, a b abc. #abc", "@abc ab/abc 12"]).split_fraction == 0.25


def test_characters_that_are_dropped_without_an_unknown_token_are_lost():
    assert measure_coverage(Tokenizer(models.BPE({"a": 0}, [])), ["aaxy"]).unknown_fraction == 0.5


@pytest.mark.parametrize("is_lossless", [False, True])
def test_fitted_tokenizer_has_every_character_and_short_words(is_lossless):
    text = "".join(np.random.default_rng(0).choice(list(CHINESE), 1000))
    tokenizer = Tokenizer.from_str(train_tokenizer([text], "subwords", 5, is_lossless))
    assert measure_coverage(tokenizer, [text]).unknown_fraction == 0
    assert max(len(word) for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == MAX_WORD_LENGTH


def save_untrained_model(config):
    job = Job(config)
    model = Model(Net.from_graph(job.graph, ReferenceBackend()), job.data.preprocessing, job.task)
    model.save("base.safetensors")
    return model


def write_reviews(name, words):
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(words, 30)) for _ in range(40)]
    pd.DataFrame({"text": texts, "label": ["yes", "no"] * 20}).to_csv(f"{name}.csv", index=False)
    return Path(f"{name}.csv")


def test_init_rejects_a_model_of_another_script(monkeypatch):
    english = write_reviews("english", ["good ", "film ", "plot ", "awful "])
    chinese = write_reviews("chinese", list(CHINESE))
    write_initial_config(Path("base.yaml"), english, base_model="none")
    save_untrained_model("base.yaml")
    monkeypatch.setattr(default_models, "ENGLISH_TEXT_MODEL", "base.safetensors")
    for path in (english, chinese):
        write_initial_config(path.with_suffix(".yaml"), path)
        assert ("Pretrained" in path.with_suffix(".yaml").read_text()) == (path == english)
    with pytest.raises(InputError, match=r"its tokenizer has no token for 100.0% .*--from none"):
        write_initial_config(Path("c.yaml"), chinese, base_model="base.safetensors")
    write_initial_config(Path("c.yaml"), chinese, ["data.max_unknown=1"], base_model="base.safetensors")
    assert "body" in Job("c.yaml").graph.nodes


@pytest.mark.parametrize("words", [["flop ", "gold ", "laufwaldmild ", "mildgaudi "], list(CHINESE)])
def test_init_selects_the_multilingual_model_for_another_language(monkeypatch, words):
    paths = {
        "ENGLISH_TEXT_MODEL": write_reviews("english", ["good ", "film ", "plot ", "awful "]),
        "MULTILINGUAL_TEXT_MODEL": write_reviews("other", words),
    }
    for constant, path in paths.items():
        write_initial_config(path.with_suffix(".yaml"), path, base_model="none")
        save_untrained_model(path.with_suffix(".yaml"))
        Path("base.safetensors").rename(f"{path.stem}.safetensors")
        monkeypatch.setattr(default_models, constant, f"{path.stem}.safetensors")
    for path in paths.values():
        write_initial_config(Path(f"new_{path.stem}.yaml"), path)
        assert f"{path.stem}.safetensors" in Path(f"new_{path.stem}.yaml").read_text()


def write_language_config(letters, **train):
    Path("t.txt").write_text("".join(np.random.default_rng(0).choice(list(letters), 400)), encoding="utf-8")
    net = [{"type": "Embedding", "num_embeddings": 9, "num_output": 9}, {"type": "SoftmaxCrossEntropy"}]
    data = {"train": "t.txt", "task": "language", "length": 8, "batch_size": 2}
    return {"data": data, "net": net, "solver": "SGD", "train": {"max_iter": 1} | train}


def test_language_fine_tuning_rejects_unknown_characters():
    save_untrained_model(write_language_config("abcd"))
    with pytest.raises(InputError, match=r"t.txt: the tokenizer of the initial weights has no token for .* 'ж'"):
        Job(write_language_config("abcж", weights="base.safetensors"))


def test_prediction_reports_unknown_characters(capsys):
    save_untrained_model(write_language_config("abcd")).predict(["abжж"])
    assert "has no token for 50.0% of the text" in " ".join(capsys.readouterr().err.split())


def test_language_model_with_a_loss_predicts_a_short_text():
    model = save_untrained_model(write_language_config("abcd"))
    expected = model.predict(["abc"])[..., :3]
    model.preprocessing.inputs.any_length = True
    np.testing.assert_array_equal(model.predict(["abc"]), expected)
