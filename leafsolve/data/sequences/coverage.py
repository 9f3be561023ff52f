"""Measures how much of a text a tokenizer loses."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_EXAMPLE_COUNT = 1000
EXAMPLE_LENGTH = 500  # characters
DEFAULT_MAX_UNKNOWN = 0.02
MAX_STRIPPED_FRACTION = 0.1  # French or German is legible without its accents, whereas Vietnamese or Hindi is not
WORD_PATTERN = re.compile(r"(?<![\w@#/.])[^\W\d_]+(?![\w/])")  # letters, outside of tags and URLs


class Coverage(NamedTuple):
    """The first two figures are each a mean over texts, relative to their characters other than whitespace."""

    unknown_fraction: float  # of characters in an unknown token, or in none
    stripped_fraction: float  # of accents and vowel signs that normalization removes
    split_fraction: float  # of the words of all texts that have several tokens
    unknown_examples: list[str]

    def describe_loss(self, max_unknown: float | None) -> str | None:
        """Return what the tokenizer loses, as a predicate, if that is more than the option `max_unknown` allows."""
        limit = DEFAULT_MAX_UNKNOWN if max_unknown is None else max_unknown
        if self.unknown_fraction > limit:
            examples = ", ".join(map(repr, self.unknown_examples))
            return f"has no token for {self.unknown_fraction:.1%} of the text, such as {examples}"
        if self.stripped_fraction > max(limit, MAX_STRIPPED_FRACTION):
            return f"removes the accents or vowel signs of {self.stripped_fraction:.1%} of the characters"
        return None


def select_examples(texts: Sequence[str]) -> list[str]:
    """Return excerpts of a reproducible random sample of `texts`."""
    generator = np.random.default_rng(0)
    examples = []
    for index in generator.choice(len(texts), min(len(texts), MAX_EXAMPLE_COUNT), replace=False):
        start = generator.integers(max(len(texts[index]) - EXAMPLE_LENGTH, 0) + 1)
        examples.append(texts[index][start : start + EXAMPLE_LENGTH].encode(errors="replace").decode())
    return examples


def _count_marks(text: str) -> int:
    return sum(unicodedata.category(character) == "Mn" for character in unicodedata.normalize("NFD", text))


@lru_cache(1)
def _find_unknown_id(tokenizer: Tokenizer) -> int | None:
    model = json.loads(tokenizer.to_str())["model"]
    unknown_id: int | None = (
        tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    )
    return unknown_id


def _measure_split_fraction(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    counts = Counter(word for text in texts for word in WORD_PATTERN.findall(text))
    encodings = tokenizer.encode_batch(list(counts), add_special_tokens=False)
    split_count = sum(count for count, encoding in zip(counts.values(), encodings, strict=True) if len(encoding) > 1)
    return split_count / max(counts.total(), 1)


def measure_coverage(tokenizer: Tokenizer, texts: Sequence[str]) -> Coverage:
    """Return the coverage of `texts`. It counts characters, since one unknown token may replace a whole sentence."""
    unknown_id = _find_unknown_id(tokenizer)
    figures, unknown_counts = [], Counter[str]()
    for text, encoding in zip(texts, tokenizer.encode_batch(list(texts), add_special_tokens=False), strict=True):
        is_visible = np.array([unicodedata.category(character)[0] not in "ZC" for character in text], bool)
        is_unknown = (
            is_visible & [unicodedata.category(character) != "Mn" for character in text] if text else is_visible
        )
        spans = list(zip(encoding.ids, encoding.offsets, strict=True))
        for _, (start, stop) in spans:
            is_unknown[start:stop] = False
        for start, stop in (span for token_id, span in spans if token_id == unknown_id):
            is_unknown[start:stop] = is_visible[start:stop]
        unknown_counts.update(text[index] for index in np.flatnonzero(is_unknown))
        normalized = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        stripped_count = 0 if text.isascii() else max(_count_marks(text) - _count_marks(normalized), 0)
        if is_visible.any():
            figures.append(np.array([is_unknown.sum(), stripped_count]) / is_visible.sum())
    unknown, stripped = np.mean(figures, axis=0).tolist() if figures else (0.0, 0.0)
    unknown_examples = [character for character, _ in unknown_counts.most_common(3)]
    return Coverage(unknown, stripped, _measure_split_fraction(tokenizer, texts), unknown_examples)
