"""The sampler, against the logits processors of transformers and NumPy's Gumbel noise."""

import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.model.generation.sampling import Sampler


@pytest.mark.parametrize("seed", range(20))
def test_filters_keep_the_tokens_that_transformers_keeps(seed):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    generator = np.random.default_rng(seed)
    logits, previous = generator.normal(size=200).astype(np.float32) * 3, generator.integers(200, size=50)
    choices = [0.5, 2.0], [5, 60, 500], [0.01, 0.6, 0.95, 1.0], [0.0, 0.1], [1.0, 1.5]
    sampler = Sampler(*(generator.choice(values).item() for values in choices))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampler.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampler.temperature),
            transformers.TopKLogitsWarper(sampler.top_k),
            transformers.TopPLogitsWarper(sampler.top_p),
            transformers.MinPLogitsWarper(sampler.min_p),
        ]
    )
    expected = np.flatnonzero(np.isfinite(processors(torch.tensor(previous[None]), torch.tensor(logits[None])).numpy()))
    assert sorted(sampler.select_candidates(sampler.apply_penalty(logits, previous.tolist()))) == expected.tolist()


@pytest.mark.parametrize("temperature", [0.1, 1, 5])
def test_unfiltered_samples_are_the_argmax_with_gumbel_noise(temperature):
    all_logits = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32) * 4
    expected = (all_logits + temperature * np.random.default_rng(1).gumbel(size=all_logits.shape)).argmax(axis=1)
    generator = np.random.default_rng(1)
    assert [Sampler(temperature).sample_token(logits, generator) for logits in all_logits] == expected.tolist()


def test_filtered_samples_follow_the_renormalized_probabilities():
    logits, generator = np.log([0.1, 0.5, 0.15, 0.25]), np.random.default_rng(0)
    samples = [Sampler(top_p=0.7).sample_token(logits, generator) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(samples) / 2000, [0, 2 / 3, 0, 1 / 3], atol=0.03)


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", np.nan), ("top_k", -1), ("top_k", 0.5), ("top_p", 1.5), ("min_p", 2), ("repetition_penalty", 0)],
)
def test_invalid_arguments_are_rejected(name, value):
    with pytest.raises(InputError, match=f"{name} should be"):
        Sampler(**{name: value})
