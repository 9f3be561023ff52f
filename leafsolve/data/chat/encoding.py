"""Tokenizes conversations. As in transformers and llama.cpp, a special token's text in a message is that token."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from leafsolve.base.errors import InputError
from leafsolve.data.chat.messages import Conversation, parse_conversation
from leafsolve.data.chat.reading import normalize_key
from leafsolve.data.chat.rendering import render_prompt
from leafsolve.data.sequences.chat_template import ConversationError
from leafsolve.data.sequences.text import TextEncoder, replace_surrogates

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@lru_cache(maxsize=1)
def load_chat_tokenizer(encoder: TextEncoder) -> Tokenizer:
    """Return the tokenizer for a template's output: it parses special tokens, adds none, and does not trim offsets."""
    tokenizer = copy.deepcopy(encoder.loaded_tokenizer)
    tokenizer.encode_special_tokens = False
    tokenizer.post_processor = None
    return tokenizer


def encode_prompt(
    encoder: TextEncoder, prompt: Sequence[Mapping[str, Any]] | Mapping[str, Any], system: str | None = None
) -> list[int]:
    """Return the tokens after which the model replies to `prompt`, a list of messages or a row of chat data."""
    try:
        if isinstance(prompt, Mapping):
            conversation = parse_prompt_row({normalize_key(name): cell for name, cell in prompt.items()})
        else:
            conversation = parse_conversation({"messages": list(prompt)})
        if system is not None:
            if any(message["role"] == "system" for message in conversation.messages):
                raise InputError("the messages already have a system message: remove it, or the argument system")
            messages = [{"role": "system", "content": system}, *conversation.messages]
            reply_indices = [index + 1 for index in conversation.reply_indices]
            conversation = Conversation(messages, reply_indices, conversation.variables)
        return encode_conversation_prompt(encoder, conversation)
    except ConversationError as error:
        raise InputError(f"the conversation: {error}") from None


def parse_prompt_row(row: Mapping[str, Any], dropped_keys: Collection[str] = ()) -> Conversation:
    """Return the conversation in `row` without its final reply, which the model generates."""
    conversation = parse_conversation(row, dropped_keys)
    if conversation.messages[-1]["role"] == "assistant":
        conversation.messages.pop()
    if not conversation.messages:
        raise ConversationError("has no message to reply to")
    return conversation


def encode_conversation_prompt(encoder: TextEncoder, conversation: Conversation) -> list[int]:
    """Return the tokens after which the model generates a reply to `conversation`, with the current date."""
    if not encoder.chat_template:
        raise InputError("the model has no chat template, so it takes a text rather than messages")
    text = render_prompt(encoder.chat_template.model_copy(update={"date": None}), conversation)
    return list(load_chat_tokenizer(encoder).encode(replace_surrogates(text)).ids)
