"""Incremental detokenization and stop strings."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from leafsolve.model.generation.streaming import decode_tokens, truncate_at_stop

VOCABULARY = ["<s>", "▁a", "b", "<0xE6>", "<0x97>", "<0xA5>"]


def create_tokenizer():
    """Return one that decodes as Llama 2's does: with byte fallback, and without the first space."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.mark.parametrize(
    ("preceding_tokens", "tokens", "skip_special_tokens", "expected"),
    [
        ([], [1, 0, 1, 3, 4, 5, 3], True, ["a", " a", "日"]),
        ([2], [1, 0, 2], False, [" a", "<s>", "b"]),
        ([3, 4, 5, 3, 4, 5], [3, 4, 5, 1], False, ["日", " a"]),
    ],
)
def test_pieces_are_whole_characters_with_their_spaces(preceding_tokens, tokens, skip_special_tokens, expected):
    assert list(decode_tokens(create_tokenizer(), tokens, preceding_tokens, skip_special_tokens)) == expected


def test_text_ends_before_the_first_complete_stop_string():
    generator = random.Random(0)

    def create_strings(count):
        return ["".join(generator.choices("abc", k=generator.randint(1, 4))) for _ in range(count)]

    for _ in range(500):
        pieces, stop_strings = create_strings(6), create_strings(2)
        prefixes = ("".join(pieces[:count]) for count in range(7))
        text = next((text for text in prefixes if any(stop in text for stop in stop_strings)), "".join(pieces))
        end = min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))
        assert "".join(truncate_at_stop(pieces, stop_strings)) == text[:end]


def test_only_a_possible_stop_string_is_buffered():
    pieces = iter(["one E", "x", " EN", "D", "unread"])
    assert list(truncate_at_stop(pieces, ["END"])) == ["one ", "Ex", " "]
    assert list(pieces) == ["unread"]
