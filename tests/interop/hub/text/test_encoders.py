"""Text encoders and text pairs, against transformers."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.interop.hub.text.models import PAIRS, TEXTS, assert_agrees, compute_logits, load_model, write_model


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet"])
def test_classifier_agrees_on_texts_and_pairs(model_type):
    reference = write_model(model_type, "SequenceClassification")
    model = load_model()
    assert_agrees(model.predict(TEXTS), compute_logits(*reference, TEXTS))
    assert_agrees(model.predict(PAIRS), compute_logits(*reference, PAIRS))


def test_every_table_format_gives_the_text_as_written():
    reference = write_model("roberta", "SequenceClassification")
    model = load_model()
    frame = pd.DataFrame(PAIRS, columns=["text", "text_pair"])
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    expected = compute_logits(*reference, PAIRS)
    renamed = frame.set_axis(["query", "passage"], axis=1)
    for source in ("t.csv", "t.parquet", "t.jsonl", frame, renamed, np.array(PAIRS), list(map(list, PAIRS))):
        assert_agrees(model.predict(source), expected)

    numerals = [f"{index}.50" for index in range(30)]
    for texts in (TEXTS, numerals):
        pd.DataFrame({"text": texts}).to_csv("t.csv", index=False)
        assert_agrees(model.predict("t.csv"), compute_logits(*reference, texts))


def test_second_text_is_never_dropped_silently(capsys):
    write_model("bert")
    model = load_model()
    with pytest.raises(InputError, match=r"has the column 'text_pair'.*data\.text=text"):
        model.predict({"text": ["a"], "text_pair": ["b"]})
    with pytest.raises(InputError, match="has text pairs"):
        model.predict([("a", "b")])
    expected = model.predict({"text": ["a"], "title": ["the cat"]})
    assert "and not the text in title" in capsys.readouterr().err
    model.preprocessing = model.preprocessing.with_overrides({"text": "review"})
    assert_agrees(model.predict({"review": ["a"], "text_pair": ["b"]}), expected)


def test_classifier_rejects_an_ambiguous_second_text(capsys):
    reference = write_model("bert", "SequenceClassification")
    model = load_model()
    table = {"text": ["a cat"], "answer": ["the cat"]}
    with pytest.raises(InputError, match=r'data\.text=\["text", "answer"\].*data\.text=text'):
        model.predict(table)
    expected = compute_logits(*reference, [("a cat", "the cat")])
    assert_agrees(model.predict({"query": ["a cat"], "passage": ["the cat"], "title": ["a b"]}), expected)
    assert "and not the text in title" in capsys.readouterr().err
    model.preprocessing = model.preprocessing.with_overrides({"text": ["text", "answer"]})
    assert_agrees(model.predict(table), expected)


def test_cross_encoder_errors_give_the_cause_and_remedy():
    write_model("bert", "SequenceClassification", num_labels=1)
    model = load_model()
    for answer in ("cat", "巴黎是法国的首都和最大城市"):
        with pytest.raises(InputError, match=r'data\.text=\["text", "answer"\]'):
            model.predict({"id": ["a1"], "text": ["a cat"], "rank": [1], "answer": [answer]})
    Path("t.tsv").write_text("a cat\tthe cat\na cat\ta b c\n")
    with pytest.raises(InputError, match=r'data\.text=\["column 1", "column 2"\].*no header was detected'):
        model.predict("t.tsv")
    with pytest.raises(InputError, match="has no loss or metric"):
        model.evaluate({"text": ["a cat"], "label": [1]})


def test_explicit_text_columns_override_conventional_names():
    reference = write_model("bert", "SequenceClassification")
    model = load_model()
    pair_logits = compute_logits(*reference, [("a cat", "the")])
    model.preprocessing = model.preprocessing.with_overrides({"text": ["passage", "query"]})
    assert_agrees(model.predict({"passage": ["a cat"], "query": ["the"]}), pair_logits)
    model.preprocessing = model.preprocessing.with_overrides({"text": "text"})
    assert_agrees(model.predict({"text": ["a cat"], "text_pair": ["the"]}), compute_logits(*reference, ["a cat"]))
    assert_agrees(model.predict([("a cat", "the")]), pair_logits)


def test_init_gives_repeated_texts_to_a_text_model():
    write_model("bert")
    rows = [(f"a cat {'abc'[index % 3]}", f"the {chr(97 + index)} cat", index % 2) for index in range(24)]
    frame = pd.DataFrame(rows, columns=["search", "result", "label"]).assign(word=["cat", "the", "a"] * 8, size=1.5)
    for names in (["search", "result"], ["search"], ["word"]):
        frame[[*names, "label"]].to_csv("t.csv", index=False)
        path = Path(f"{'_'.join(names)}.yaml")
        write_initial_config(path, Path("t.csv"), base_model="model")
        inputs = Job(path).data.preprocessing.table_input
        assert [(column.name, column.type) for column in inputs.columns] == [(name, "text") for name in names]

    frame[["word", "size", "label"]].to_csv("t.csv", index=False)
    with pytest.raises(InputError, match=r"the data is tables.*data\.text=NAME"):
        write_initial_config(Path("t.yaml"), Path("t.csv"), base_model="model")


@pytest.mark.parametrize("head", ["", "SequenceClassification"])
def test_finetuning_reads_segments_only_for_pairs(head):
    _, tokenizer = write_model("bert", head, num_labels=1)
    rows = [(f"cat {'abc'[index % 3]}", f"the {chr(97 + index)} cat", index % 2) for index in range(24)]
    frame = pd.DataFrame(rows, columns=["query", "passage", "label"])
    frame[["passage", "query", "label"]].to_csv("pairs.csv", index=False)
    write_initial_config(Path("pairs.yaml"), Path("pairs.csv"), base_model="model")
    job = Job("pairs.yaml")
    expected = tokenizer(*rows[0][:2])
    for name, key in (("data", "input_ids"), ("data.segments", "token_type_ids")):
        assert job.data.train.arrays[name][np.array([0])][0, : len(expected[key])].tolist() == expected[key]
    assert job.graph.nodes["body.segments"].inputs[1].name == "data.segments"

    write_initial_config(Path("texts.yaml"), Path("pairs.csv"), ["data.drop=query", "data.text=passage"], None, "model")
    graph = Job("texts.yaml").graph
    assert "body.segments" not in graph.nodes and "data.segments" not in graph.input_shapes


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_exported_file_takes_pairs(model_type):
    reference, tokenizer = write_model(model_type, "SequenceClassification")
    load_model().export("m.onnx")
    batch = tokenizer(PAIRS, truncation=True, padding="max_length", return_tensors="np")
    inputs = {"data": batch["input_ids"], "data.length": batch["attention_mask"].sum(axis=1)}
    if model_type == "bert":
        inputs["data.segments"] = batch["token_type_ids"]
    (actual,) = onnxruntime.InferenceSession("m.onnx").run(None, inputs)
    assert_agrees(actual, compute_logits(reference, tokenizer, PAIRS))


def test_relative_bias_is_one_weight_of_all_blocks():
    write_model("mpnet")
    names = leafsolve.load(leafsolve.import_hub("model", "imported")).weights()
    assert [name for name in names if "relative" in name] == ["blocks.0.self_attn.relative_bias"]
