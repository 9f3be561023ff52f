"""Converts rows to a dataset of tokens and labels, and reports all invalid rows in one error."""

from __future__ import annotations

import json
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, format_list, track_progress, truncate_lines, warn
from leafsolve.data.chat.dataset import IGNORED_LABEL, ConversationDataset, build_conversation_dataset
from leafsolve.data.chat.encoding import load_chat_tokenizer
from leafsolve.data.chat.messages import Conversation, parse_conversation
from leafsolve.data.chat.reading import Row
from leafsolve.data.chat.rendering import RenderedConversation, prefetch_renderings, render_replies
from leafsolve.data.chat.template_selection import MISSING_TEMPLATE_HINT, PLAIN_TEMPLATE
from leafsolve.data.sequences.chat_template import ConversationError
from leafsolve.data.sequences.coverage import select_examples
from leafsolve.data.sequences.text import TextEncoder, replace_surrogates

if TYPE_CHECKING:
    from tokenizers import Encoding

BATCH_SIZE = 64  # conversations; their renderings and encodings take many times the memory of the token IDs
MAX_REPORTED_CAUSES = 10
MAX_REPORTED_ROWS = 20  # for each cause


class RowErrors:
    """Collects the errors of `rows`. Those that differ only in numbers share a line of the report."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._errors: dict[int, str] = {}

    @contextmanager
    def collect_error(self, index: int) -> Iterator[None]:
        """Record a `ConversationError` of the block as that of row `index`, instead of raising it."""
        try:
            yield
        except ConversationError as error:
            self._errors[index] = str(error)

    def raise_errors(self) -> None:
        """Raise one `InputError` that names the invalid rows, if there are any."""
        indices_by_cause = defaultdict(list)
        for index, message in sorted(self._errors.items()):
            indices_by_cause[re.sub(r"\d[\d,]*", "", message)].append(index)
        lines = []
        for first_index, *other_indices in indices_by_cause.values():
            others = [re.split("[: ]", self._rows[index].location)[-1] for index in other_indices]
            suffix = f" (likewise {format_list(others, MAX_REPORTED_ROWS)})" if others else ""
            lines.append(f"{self._rows[first_index].location}: {self._errors[first_index]}{suffix}")
        if lines:
            raise InputError("\n".join(truncate_lines(lines, MAX_REPORTED_CAUSES)))


class EncodedRows(NamedTuple):
    dataset: ConversationDataset
    prompts: list[str]  # what precedes each conversation's last reply, which identifies duplicates


class ConversationEncoder:
    """Renders and tokenizes rows.

    Args:
        encoder: The model's tokenizer and template.
        dropped_keys: The columns and keys of messages to omit.
        max_length: The value of `data.length`, if it is set.
    """

    def __init__(self, encoder: TextEncoder, dropped_keys: Collection[str], max_length: int | None = None) -> None:
        assert encoder.chat_template
        self._tokenizer = load_chat_tokenizer(encoder)
        self._template = encoder.chat_template
        self._is_plain = encoder.chat_template.source.endswith(PLAIN_TEMPLATE)
        self._dropped_keys = dropped_keys
        self._max_length = max_length or encoder.length
        self._limit_description = (
            f"data.length is {max_length:,}: shorten it, or raise data.length"
            if max_length
            else f"the model's context length is {encoder.length:,}: shorten it, or train with a larger data.length"
        )
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        special_texts = [re.escape(token.content) for token in added_tokens.values() if token.special]
        self._special_pattern = re.compile("|".join(special_texts) or "(?!)")

    def encode_rows(self, rows: Sequence[Row], source_name: str) -> EncodedRows:
        """Return one sample for each of `rows`."""
        errors, samples, prompts, texts, special_locations = RowErrors(rows), [], [], [], []
        for index, conversation, rendered, encoding in self._iterate_encodings(rows, errors):
            with errors.collect_error(index):
                samples.append(self._label_tokens(encoding, rendered.reply_spans))
            prompts.append(json.dumps(conversation.messages[: conversation.reply_indices[-1]], sort_keys=True))
            texts.append(conversation.messages[conversation.reply_indices[-1]]["content"])
            if any(self._special_pattern.search(message["content"]) for message in conversation.messages):
                special_locations.append(rows[index].location)
        errors.raise_errors()
        if special_locations:
            warn(
                f"{special_locations[0]}: a message contains the text of a special token, which the model reads as "
                f"that token ({format_count(len(special_locations), 'conversation')} in all)"
            )
        return EncodedRows(build_conversation_dataset(samples, source_name, select_examples(texts)), prompts)

    def _iterate_encodings(
        self, rows: Sequence[Row], errors: RowErrors
    ) -> Iterator[tuple[int, Conversation, RenderedConversation, Encoding]]:
        """Yield each valid row's index and forms, and add the other rows to `errors`."""
        starts = range(0, len(rows), BATCH_SIZE)
        for start in track_progress(starts, "Tokenizing conversations", len(starts)):
            conversations, batch = {}, []
            for index, row in enumerate(rows[start : start + BATCH_SIZE], start):
                with errors.collect_error(index):
                    conversations[index] = self._parse_row(row)
            renderings = prefetch_renderings(self._template, list(conversations.values()))
            for (index, conversation), prefetched in zip(conversations.items(), renderings, strict=True):
                with errors.collect_error(index):
                    batch.append((index, conversation, render_replies(self._template, conversation, prefetched)))
            texts = [replace_surrogates(rendered.text) for _, _, rendered in batch]
            for item, encoding in zip(batch, self._tokenizer.encode_batch(texts), strict=True):
                yield *item, encoding

    def _parse_row(self, row: Row) -> Conversation:
        conversation = parse_conversation(row.cells, self._dropped_keys)
        if self._is_plain and not conversation.is_plain:
            raise ConversationError(f"has messages, but {MISSING_TEMPLATE_HINT}")
        return conversation

    def _label_tokens(self, encoding: Encoding, spans: Sequence[tuple[int, int]]) -> tuple[Array, Array]:
        """Return the tokens before the last label, and their labels: the tokens that overlap one of `spans`."""
        if len(encoding) > self._max_length:
            raise ConversationError(f"is too long: it has {len(encoding):,} tokens, and {self._limit_description}")
        tokens = np.array(encoding.ids, np.int32)
        labels = np.full_like(tokens, IGNORED_LABEL)
        indices, last = range(len(tokens)), 0

        def get_offsets(index: int) -> tuple[int, int]:
            return encoding.token_to_chars(index) or (0, 0)

        for start, stop in spans:
            first = max(bisect_right(indices, start, key=lambda index: get_offsets(index)[1]), 1)
            last = bisect_left(indices, stop, key=lambda index: get_offsets(index)[0])
            if last <= first:
                raise ConversationError("has a reply without a token of its own")
            labels[first:last] = tokens[first:last]
        return tokens[: last - 1], labels[1:last]
