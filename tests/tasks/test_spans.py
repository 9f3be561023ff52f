"""Labelled spans of token classifiers."""

import numpy as np
import pandas as pd
import pytest
import transformers

from leafsolve.data.sequences.overlapping import TextLayout, plan_windows
from leafsolve.model.predictions import write_predictions
from leafsolve.tasks.spans import group_spans
from tests.interop.hub.text.models import load_model, write_model

LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))


def test_spans_agree_with_the_pipeline(tmp_path):
    reference, tokenizer = write_model("bert", "TokenClassification", id2label=LABELS, num_hidden_layers=1)
    texts = ["  Ann, the cat.", "", "Zo\xe9 🤗 東京 to b c d"]
    pipeline = transformers.pipeline("ner", reference, tokenizer=tokenizer, aggregation_strategy="first")
    expected = [
        (row, text[span["start"] : span["end"]], span["entity_group"], span["start"], span["end"], span["score"])
        for row, text in enumerate(texts)
        for span in pipeline(text)
    ]
    model = load_model()
    write_predictions(model, texts, tmp_path / "spans.csv")
    from_python = [(row, *span) for row, spans in enumerate(model.find_spans(texts)) for span in spans]
    assert len(expected) > 3
    for actual in (from_python, list(pd.read_csv("spans.csv").itertuples(index=False))):
        assert [span[:5] for span in actual] == [span[:-1] for span in expected]
        np.testing.assert_allclose([span[5] for span in actual], [span[-1] for span in expected], rtol=1e-4)


def test_every_word_of_a_long_text_is_labelled():
    write_model("roberta", "TokenClassification", id2label={0: "B-A", 1: "B-B"})
    text = " ".join(["cat", "a", "Zo\xe9"] * 20)
    long_spans, short_spans = load_model().find_spans([text, "b"])
    assert [span.text for span in long_spans] == text.split()
    assert [(span.start, span.end) for span in short_spans] == [(0, 1)]


@pytest.mark.parametrize("capacity", [1, 2, 7, 16])
def test_windows_predict_each_token_once(capacity):
    for token_count in range(60):
        windows = list(plan_windows(token_count, capacity))
        assert [index for _, first, stop in windows for index in range(first, stop)] == list(range(token_count))
        assert all(start <= first and stop <= start + capacity for start, first, stop in windows)


def test_iobes_labels_close_spans():
    labels = ["B-X", "E-X", "S-X", "I-X", "O"]
    layout = TextLayout("a b c d e", np.array([[2 * i, 2 * i + 1] for i in range(5)]), np.arange(5), [])
    spans = group_spans(layout, np.eye(5), labels)
    assert [(span.text, span.tags) for span in spans] == [("a b", "B-X E-X"), ("c", "S-X"), ("d", "I-X")]
