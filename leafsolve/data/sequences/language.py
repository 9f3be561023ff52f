"""Splits a text into windows of tokens, each labelled with the same window shifted by one token."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count
from leafsolve.data.sequences.coverage import select_examples
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.sequences.windows import TokenWindows

DEFAULT_WINDOW_LENGTH = 64
CHUNK_PATTERN = re.compile(r"(?s).{1,4000}(?:\n|\Z)|.{1,4000}(?= )|.{1,4000}")


def split_text(text: str) -> list[str]:
    """Split `text` into chunks for the tokenizer: at a newline or a space where possible, since tokens end there."""
    return CHUNK_PATTERN.findall(text)


def encode_text(encoder: TextEncoder, text: str) -> Array:
    """Return the token IDs of a text of any length."""
    return np.concatenate([np.zeros(0, np.int32), *encoder.encode_texts(split_text(text))])


def build_text_dataset(encoder: TextEncoder, texts: list[str], source_name: str, shortest: bool) -> Dataset:
    """Return one sample per text, padded to `encoder.length`, or with `shortest` only to the longest text."""
    windows = encoder.encode_padded(texts, "data", source_name)["data"]
    assert isinstance(windows, TokenWindows) and windows.lengths is not None
    return Dataset({"data": replace(windows, size=int(windows.lengths.max())) if shortest else windows}, source_name)


def build_window_dataset(
    encoder: TextEncoder, text: str, source_name: str, labelled: bool, stride: int | None = None, shortest: bool = False
) -> Dataset:
    """Return the windows of `text`.

    Args:
        encoder: The tokenizer and the window length.
        text: The text.
        source_name: The prefix of error messages.
        labelled: Whether to add labels, and drop an incomplete last window. Otherwise that window is padded.
        stride: The distance between the starts of two windows. The default is the window length.
        shortest: Whether a text that is shorter than one window keeps its length.
    """
    tokens = encode_text(encoder, text)
    length = encoder.length
    starts = np.arange(0, len(tokens) - (length if labelled else 0), stride or length)
    if not len(starts):
        hint = f", but a window and its label need {length + 1}: use more text, or a smaller data.length"
        raise InputError(f"{source_name}: has {format_count(len(tokens), 'token')}{hint if labelled else ''}")
    if labelled:
        inputs = TokenWindows(tokens, starts, length, example_texts=select_examples(split_text(text)))
        return Dataset({"data": inputs, "label": replace(inputs, starts=starts + 1)}, source_name)
    size = min(length, len(tokens)) if shortest else length
    return Dataset({"data": TokenWindows(tokens, starts, size, len(tokens) - starts)}, source_name)
