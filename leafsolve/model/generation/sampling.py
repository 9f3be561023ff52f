"""Selects the next token from its logits, with the filters of transformers in their order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError

TAIL_PROBABILITY = 0.01
MAX_NOISE_RANGE = 8.3  # of the Gumbel noise of a float64 uniform sample above `TAIL_PROBABILITY`: −3.61 to 4.61


@dataclass(frozen=True)
class Sampler:
    """The sampling arguments of `Model.generate`. The defaults sample the softmax of the logits."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature should be finite and not below 0, but is {self.temperature}")
        require_count("top_k", self.top_k)
        if not 0 <= self.top_p <= 1:
            raise InputError(f"top_p should be from 0 to 1, but is {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p should be from 0 to 1, but is {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty should be finite and above 0, but is {self.repetition_penalty}")

    def sample_token(self, logits: Array, generator: np.random.Generator) -> int:
        """Return an index into `logits`, which are already penalized."""
        best_token = int(logits.argmax())  # which is the first NaN, if there is one
        if np.isnan(logits[best_token]):
            raise InputError("the model's logits are NaN")
        if self.temperature == 0 or np.isinf(logits[best_token]):
            return best_token
        if not (self.top_k or self.min_p) and self.top_p == 1:
            return _sample_softmax(logits, self.temperature, generator)
        candidates = self.select_candidates(logits)
        return int(candidates[_sample_softmax(logits[candidates], self.temperature, generator)])

    def apply_penalty(self, logits: Array, tokens: Sequence[int]) -> Array:
        """Return `logits` with those of `tokens` lowered by the repetition penalty (Keskar et al., 2019)."""
        if self.repetition_penalty == 1:
            return logits
        logits, repeated = logits.copy(), logits[list(tokens)]
        logits[list(tokens)] = repeated * np.where(repeated < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        return logits

    def select_candidates(self, logits: Array) -> Array:
        """Return the tokens that pass `top_k`, which keeps ties, then `top_p`, and then `min_p`."""
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):  # the ratios are to the largest probability
            ratios = np.exp((logits[tokens] - logits.max()) / np.float64(self.temperature))
        indices = _select_nucleus(ratios / ratios.sum(), self.top_p) if self.top_p < 1 else np.arange(len(tokens))
        return np.asarray(tokens[indices[ratios[indices] >= self.min_p]])


def _select_nucleus(probabilities: Array, top_p: float) -> Array:
    """Return the fewest indices whose `probabilities` sum to `top_p`. Those that are too small are not sorted."""
    order = np.flatnonzero(probabilities >= min((1 - top_p) / len(probabilities), probabilities.max()))
    order = order[np.argsort(-probabilities[order])]
    return order[: np.searchsorted(probabilities[order].cumsum(), top_p) + 1]


def require_count(name: str, value: Any) -> None:
    """Raise `InputError` unless the argument `name` is a non-negative integer."""
    if not (isinstance(value, Integral) and int(value) >= 0):
        raise InputError(f"{name} should be an integer and not below 0, but is {value}")


def _sample_softmax(logits: Array, temperature: float, generator: np.random.Generator) -> int:
    """Return the argmax of `logits` plus Gumbel noise, which is computed only for the tokens that can attain it."""
    uniform = generator.random(len(logits))
    tokens = np.flatnonzero((uniform < TAIL_PROBABILITY) | (logits >= logits.max() - temperature * MAX_NOISE_RANGE))
    return int(tokens[np.argmax(logits[tokens] - temperature * np.log(-np.log1p(-uniform[tokens])))])
