"""Converts a stream of tokens to a stream of text, and ends that at a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"
CONTEXT_TOKEN_COUNT = 4  # enough for one character of single bytes


def decode_tokens(
    tokenizer: Tokenizer, tokens: Iterable[int], preceding_tokens: Sequence[int], skip_special_tokens: bool
) -> Iterator[str]:
    """Yield the text that `tokens` add to that of `preceding_tokens`, in whole characters.

    Each piece is decoded after the previous one, since a decoder may strip the space at the start of a text.
    """
    decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
    context = list(preceding_tokens[-CONTEXT_TOKEN_COUNT:])
    while context and decode(context).startswith(REPLACEMENT_CHARACTER):
        del context[0]
    pending: list[int] = []
    piece = ""
    for token in tokens:
        pending.append(token)
        piece = decode(context + pending)[len(decode(context)) :]
        if piece and not piece.endswith(REPLACEMENT_CHARACTER):
            yield piece
            context, pending, piece = pending, [], ""
    if piece := piece.rstrip(REPLACEMENT_CHARACTER):
        yield piece


def truncate_at_stop(pieces: Iterable[str], stop_strings: Sequence[str]) -> Iterator[str]:
    """Yield the text before the first of `stop_strings`. A suffix that may start one is buffered until it cannot."""
    buffered = ""
    for piece in pieces:
        buffered += piece
        if offsets := [buffered.index(stop) for stop in stop_strings if stop in buffered]:
            buffered = buffered[: min(offsets)]
            break
        starts = (i for i in range(len(buffered)) if any(stop.startswith(buffered[i:]) for stop in stop_strings))
        if end := next(starts, len(buffered)):
            yield buffered[:end]
            buffered = buffered[end:]
    if buffered:
        yield buffered
