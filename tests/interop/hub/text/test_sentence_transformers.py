"""Pooling, prompts and modules, against sentence-transformers."""

import shutil
from importlib import import_module

import pytest
import torch

from tests.interop.hub.text.models import TEXTS, assert_agrees, load_model, write_model

pytestmark = pytest.mark.thorough  # importing the library takes seconds

ALL_MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@pytest.fixture
def modules():
    return import_module("sentence_transformers.sentence_transformer.modules")


def assert_same_embeddings(encoder, further_modules, **options):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(modules=[encoder, *further_modules], device="cpu", **options)
    reference.save("saved", create_model_card=False)
    assert_agrees(load_model("saved").predict(TEXTS), reference.encode(TEXTS))
    shutil.rmtree("saved")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_modes_and_default_prompt(modules, include_prompt):
    write_model("mpnet")
    encoder = modules.Transformer("model", max_seq_length=14)
    for mode in (ALL_MODES, "cls"):
        pooling = modules.Pooling(8, mode, include_prompt=include_prompt)
        assert_same_embeddings(encoder, [pooling], prompts={"query": "q: "}, default_prompt_name="query")


def test_modules_lower_case_and_truncate_dim(modules):
    write_model("roberta")
    torch.manual_seed(0)
    further_modules = [
        modules.Pooling(8, "max"),
        modules.Dense(8, 6),
        modules.Dropout(0.5),
        modules.LayerNorm(6),
        modules.Dense(6, 5, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    assert_same_embeddings(modules.Transformer("model", do_lower_case=True), further_modules, truncate_dim=3)
