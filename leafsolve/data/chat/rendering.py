"""Renders a conversation, locates its replies in the text, and verifies that the template has dropped nothing.

A reply starts where the rendering of the earlier messages with the generation prompt ends, and stops where the
rendering up to the reply ends. Many templates render earlier messages differently once more follow, so neither need be
a prefix of the whole text. Therefore a marker is appended to each message, and only the tail of such a rendering, which
is the text after its last marker, is compared with the whole text.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from leafsolve.data.chat.messages import REASONING_KEYS, Conversation
from leafsolve.data.sequences.chat_template import (
    ChatTemplate,
    ConversationError,
    Message,
    RenderRequest,
    get_rendered_text,
)

MARKER_PATTERN = re.compile(r"QZX(\d+[CT])XZQ")  # the message's index, and C for its content or T for its tool calls
TAG_PATTERN = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")  # the forms of special tokens
PIECE_PATTERN = re.compile(rf"{TAG_PATTERN.pattern}|\w+|.", re.DOTALL)
# The keys of a message that have their own validation, or that a template need not render.
STANDARD_KEYS = ("role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS)


class RenderedConversation(NamedTuple):
    text: str
    reply_spans: list[tuple[int, int]]  # in characters


class Prefix(NamedTuple):
    """Identifies a rendering of the first `message_count` messages of a conversation."""

    message_count: int
    is_prompt: bool
    is_marked: bool

    def create_request(self, conversation: Conversation) -> RenderRequest:
        messages = conversation.messages[: self.message_count]
        if self.is_marked:
            messages = [_mark_message(message, index) for index, message in enumerate(messages)]
        return RenderRequest(messages, self.is_prompt, conversation.variables)


Renderings = Mapping[Prefix, str | ConversationError]


class _MarkedText(NamedTuple):
    text: str  # without markers
    offsets: dict[str, int]  # of the first occurrence of each marker, in order

    @staticmethod
    def parse(marked_text: str) -> _MarkedText:
        parts, offset = MARKER_PATTERN.split(marked_text), 0
        offsets: dict[str, int] = {}
        for text, marker in zip(parts[::2], parts[1::2], strict=False):
            offset += len(text)
            offsets.setdefault(marker, offset)
        return _MarkedText("".join(parts[::2]), offsets)


def render_prompt(template: ChatTemplate, conversation: Conversation) -> str:
    """Return the text after which the model generates a reply to `conversation`."""
    text = template.render(conversation.messages, True, **conversation.variables)
    _MarkedConversation(template, conversation, is_prompt=True).validate_messages()
    _validate_keys(template, conversation, is_prompt=True)
    return text


def prefetch_renderings(template: ChatTemplate, conversations: Sequence[Conversation]) -> list[Renderings]:
    """Return what `render_replies` is likely to render for each of `conversations`, from one batch of requests."""
    groups = list(map(_list_likely_prefixes, conversations))
    pairs = zip(conversations, groups, strict=True)
    results = iter(template.render_batch([prefix.create_request(item) for item, group in pairs for prefix in group]))
    return [{prefix: next(results) for prefix in group} for group in groups]


def _list_likely_prefixes(conversation: Conversation) -> list[Prefix]:
    """Return the whole text, and the prefixes whose tails `find_end` reuses for the other turns."""
    count, indices = len(conversation.messages), conversation.reply_indices
    if not indices:
        return []
    prompt_count = indices[-1] if conversation.messages[0]["role"] == "system" else indices[0]
    replies = [Prefix(reply_count, False, True) for reply_count in {count, indices[0] + 1}]
    return [Prefix(count, False, False), Prefix(prompt_count, True, True), *replies]


def _render_prefix(
    template: ChatTemplate, conversation: Conversation, prefix: Prefix, prefetched: Renderings | None
) -> str:
    if prefetched and prefix in prefetched:
        return get_rendered_text(prefetched[prefix])
    messages, is_prompt, variables = prefix.create_request(conversation)
    return template.render(messages, is_prompt, **variables)


def render_replies(
    template: ChatTemplate, conversation: Conversation, prefetched: Renderings | None = None
) -> RenderedConversation:
    """Return the text of `conversation`, and the span of each reply that is learned."""
    messages, reply_indices = conversation.messages, conversation.reply_indices
    _validate_replies(conversation)
    text = _render_prefix(template, conversation, Prefix(len(messages), False, False), prefetched)
    marked = _MarkedConversation(template, conversation, is_prompt=False, prefetched=prefetched)
    if marked.whole.text == text:
        marked.restore_system_prompt(reply_indices[-1])
        text = marked.whole.text
        marked.validate_messages()
        spans = [(marked.find_end(index, True), marked.find_end(index + 1, False)) for index in reply_indices]
    else:  # the template inspects the end of a message
        marked.validate_messages()
        spans = [_find_prefix_span(template, conversation, index, text) for index in reply_indices]
    _validate_keys(template, conversation, is_prompt=False)
    for index, (start, stop) in zip(reply_indices, spans, strict=True):
        # A generation prompt may have the start of the reply, such as <think>.
        previous_end = min(marked.whole.offsets.get(f"{index - 1}C", start), start)
        _validate_reply_text(messages[index], index + 1, text[previous_end:stop])
    return RenderedConversation(text, spans)


class _MarkedConversation:
    """A conversation whose messages have markers. `whole` is its rendering."""

    def __init__(
        self, template: ChatTemplate, conversation: Conversation, is_prompt: bool, prefetched: Renderings | None = None
    ) -> None:
        self._render = partial(_render_prefix, template, conversation, prefetched=prefetched)
        self._messages = conversation.messages
        self._tails: dict[tuple[bool, str, str], str] = {}  # so that the time is linear in the number of turns
        self.whole = self._render_prefix(len(self._messages), is_prompt)

    def _render_prefix(self, count: int, is_prompt: bool) -> _MarkedText:
        return _MarkedText.parse(self._render(Prefix(count, is_prompt, True)))

    def find_end(self, count: int, is_prompt: bool) -> int:
        """Return the offset in `whole` at which the rendering of the first `count` messages ends."""
        text, offsets = self.whole
        if count == len(self._messages) and not is_prompt:
            return len(text)
        message, marker = self._messages[count - 1], f"{count - 1}C"
        is_cacheable = message.keys() == {"role", "content"} and marker in offsets
        key = (is_prompt, message["role"], message["content"][len(message["content"].rstrip()) :])
        if is_cacheable and key in self._tails:
            return _match_tail(self._tails[key], text, offsets[marker], is_prompt)
        prefix = self._render_prefix(count, is_prompt)
        anchor = next((name for name in reversed(prefix.offsets) if name in offsets), "")
        tail = prefix.text[prefix.offsets.get(anchor, 0) :]
        if is_cacheable and anchor == marker:
            self._tails[key] = tail
        return _match_tail(tail, text, offsets.get(anchor, 0), is_prompt)

    def restore_system_prompt(self, index: int) -> None:
        """If the text before message `index` lacks the system prompt, replace it with the prompt of generation.

        Mistral's template renders the system prompt only if the last message is the user's.
        """
        if self._messages[0]["role"] != "system" or not self._messages[0]["content"].strip():
            return
        start = self.find_end(index, True)
        if self.whole.offsets.get("0C", start + 1) <= start:
            return
        prompt = self._render_prefix(index, True)
        shift = len(prompt.text) - start
        later_offsets = {name: offset + shift for name, offset in self.whole.offsets.items() if offset > start}
        self.whole = _MarkedText(prompt.text + self.whole.text[start:], prompt.offsets | later_offsets)

    def validate_messages(self) -> None:
        """Require `whole` to have every marker."""
        for index, message in enumerate(self._messages):
            values = {"C": message["content"].strip(), "T": message.get("tool_calls")}
            for suffix, key in ("C", "content"), ("T", "tool_calls"):
                if values[suffix] and f"{index}{suffix}" not in self.whole.offsets:
                    raise ConversationError(
                        f"the chat template drops the {key} of message {index + 1} (role {message['role']}): "
                        "merge it into another message, or set data.chat_template"
                    )


def _mark_message(message: Message, index: int) -> Message:
    """Return `message` with markers after its content, before any whitespace, and after its last tool's name."""
    marked = dict(message)
    if content := message["content"].rstrip():
        marked["content"] = f"{content}QZX{index}CXZQ{message['content'][len(content) :]}"
    if "tool_calls" in message:
        *calls, call = message["tool_calls"]
        function = call.get("function", call)
        function = function | {"name": f"{function['name']}QZX{index}TXZQ"}
        marked["tool_calls"] = [*calls, call | {"function": function} if "function" in call else function]
    return marked


def _match_tail(tail: str, text: str, start: int, is_prompt: bool) -> int:
    """Return the end of the whole tags and words that `tail` has in common with `text` from `start` on."""
    offset = start
    for piece in PIECE_PATTERN.findall(tail):
        if not text.startswith(piece, offset):
            # An earlier reply may end with another end-of-turn token than the last one.
            is_unterminated = not is_prompt and TAG_PATTERN.match(piece) and not text[start:offset].strip()
            tag = TAG_PATTERN.match(text, offset) if is_unterminated else None
            return tag.end() if tag else offset
        offset += len(piece)
    return offset


def _find_prefix_span(template: ChatTemplate, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
    """Return the span of the reply `index` without markers, for which the renderings must be prefixes of `text`."""
    prompt = template.render(conversation.messages[:index], True, **conversation.variables)
    replied = template.render(conversation.messages[: index + 1], **conversation.variables)
    if not (text.startswith(replied) and replied.startswith(prompt)):
        raise ConversationError(
            f"message {index + 1} cannot be located in the chat template's output: set data.chat_template"
        )
    return len(prompt), len(replied)


def _validate_keys(template: ChatTemplate, conversation: Conversation, is_prompt: bool) -> None:
    """Reject a variable or a key of a message without which the template gives the same text."""
    messages, variables = conversation.messages, conversation.variables
    keys = {key for message in messages for key in message if key != "name" or message["role"] != "tool"}
    for key in sorted(keys.difference(STANDARD_KEYS) | (variables.keys() & {"tools", "documents"})):
        text = template.render(messages, is_prompt, **variables)
        other_messages = [{name: message[name] for name in message if name != key} for message in messages]
        other_variables = {name: variables[name] for name in variables if name != key}
        try:
            is_ignored = template.render(other_messages, is_prompt, **other_variables) == text
        except ConversationError:
            is_ignored = False
        if is_ignored:
            raise ConversationError(f"the chat template ignores '{key}': remove it, or list it in data.drop")


def _validate_replies(conversation: Conversation) -> None:
    messages, reply_indices = conversation.messages, conversation.reply_indices
    if not reply_indices:
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        raise ConversationError(f"has no reply to learn: expected the role assistant with weight 1, got {roles}")
    if reply_indices[0] == 0:
        raise ConversationError('starts with a reply, which has no prompt: add one, or give the reply "weight": 0')
    for index in reply_indices:
        if not (messages[index]["content"].strip() or messages[index].get("tool_calls")):
            raise ConversationError(f"has no reply in message {index + 1}: the assistant's content is empty")


def _validate_reply_text(message: Message, number: int, text: str) -> None:
    """Require `text` to have all of the reply `message`, whose whitespace a template may change."""
    for key in ("content", REASONING_KEYS[0]):
        content = str(message.get(key, ""))
        if content not in text and not all(word in text for word in re.findall(r"\w+", TAG_PATTERN.sub(" ", content))):
            raise ConversationError(
                f"the chat template drops {'part of the content' if key == 'content' else f'the {key}'} of message "
                f'{number}, as some do with earlier reasoning: remove that, give the reply "weight": 0, '
                "or set data.chat_template"
            )
