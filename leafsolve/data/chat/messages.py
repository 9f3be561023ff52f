"""Converts the rows of the common chat formats to the messages and variables that a template takes."""

import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from leafsolve.data.sequences.chat_template import ConversationError, Message
from leafsolve.data.tables.chat_columns import (
    MEANINGFUL_COLUMNS,
    MESSAGE_COLUMNS,
    PAIR_COLUMNS,
    SYSTEM_COLUMNS,
    VARIABLE_COLUMNS,
)

KEY_ALIASES = {"from": "role", "value": "content"}  # ShareGPT's
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read one of the first two
# Most templates print any role, so a reply under another name would be rendered without being learned.
ASSISTANT_ROLES = ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call")
ROLE_ALIASES = {"human": "user", "observation": "tool"} | dict.fromkeys(ASSISTANT_ROLES, "assistant")


class Conversation(NamedTuple):
    messages: list[Message]
    reply_indices: list[int]  # of the assistant's messages that are learned
    variables: dict[str, Any]  # of the template, such as `tools`
    is_plain: bool = False  # whether it was given as two strings, which a model without a template can learn


def parse_conversation(row: Mapping[str, Any], dropped_keys: Collection[str] = ()) -> Conversation:
    """Return the conversation in `row`, without the columns and message keys in `dropped_keys`."""
    cells = {name: cell for name, cell in row.items() if name not in dropped_keys and cell not in (None, "", [])}
    system = [{"role": "system", "content": cells[name]} for name in SYSTEM_COLUMNS if name in cells]
    items, is_plain = _pop_messages(cells, row.keys())
    unused_names = [name for name in cells if name in MEANINGFUL_COLUMNS or name.startswith("chat_template_kwargs.")]
    if str(cells.get("label")).lower() == "false":  # marks a reply that should be avoided
        unused_names.append("label")
    if unused_names:
        raise ConversationError(
            f"the column '{unused_names[0]}' would be ignored: move it into the messages, or list it in data.drop"
        )
    messages: list[Message] = []
    reply_indices = []
    for number, item in enumerate(items, 1):
        message = parse_message(item, number, dropped_keys)
        if _pop_weight(message, number) and message["role"] == "assistant":
            reply_indices.append(len(messages))
        messages.append(message)
    if system and system != messages[:1]:
        if len(system) > 1 or messages[0]["role"] == "system":
            raise ConversationError("has two system prompts: remove one, or list the column in data.drop")
        messages.insert(0, parse_message(system[0], 0))
        reply_indices = [index + 1 for index in reply_indices]
    variables = {name: _parse_json(cells[name], name, list) for name in VARIABLE_COLUMNS if name in cells}
    variables = _parse_json(cells.get("chat_template_kwargs", {}), "chat_template_kwargs", dict) | variables
    variables = {name: value for name, value in variables.items() if value not in (None, [])}
    if "add_generation_prompt" in variables or "messages" in variables:
        raise ConversationError("chat_template_kwargs cannot set messages or add_generation_prompt")
    return Conversation(messages, reply_indices, variables, is_plain and not system)


def iterate_keys(row: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names that `data.drop` can remove from `row`: its columns, and the keys of its messages."""
    yield from row
    for name in row.keys() & {*MESSAGE_COLUMNS, *(name for pair in PAIR_COLUMNS for name in pair)}:
        with suppress(ConversationError):  # the cell is not a list of messages
            items = _parse_json(row[name], name, list)
            yield from (str(key) for item in items if isinstance(item, Mapping) for key in item)


def _pop_messages(cells: dict[str, Any], names: Collection[str]) -> tuple[list[Any], bool]:
    """Remove the conversation from `cells`. Return its messages, and whether they were plain strings."""
    if name := next((name for name in MESSAGE_COLUMNS if name in cells), None):
        if not (items := _parse_json(cells.pop(name), name, list)):
            raise ConversationError(f"'{name}' is empty")
        contents = [item.get("content", item.get("value")) for item in items if isinstance(item, Mapping)]
        if cells.get("prompt") in contents:  # a copy, as in UltraChat
            cells.pop("prompt", None)
        return items, False
    pairs = [pair for pair in PAIR_COLUMNS if pair[0] in cells]
    if not pairs:
        prompt_names = (*MESSAGE_COLUMNS, *(pair[0] for pair in PAIR_COLUMNS))
        if empty_name := next((name for name in prompt_names if name in names), None):
            raise ConversationError(f"'{empty_name}' is empty or listed in data.drop: fill it in, or remove the row")
        raise ConversationError(
            f"expected a non-empty 'messages', or 'prompt' and 'completion', got the columns {', '.join(names)}"
        )
    prompt_name, reply_name = next((pair for pair in pairs if pair[1] in cells), pairs[0])
    prompt, reply = cells.pop(prompt_name), cells.pop(reply_name, [])
    if prompt_name == "instruction" and isinstance(prompt, str):
        prompt = "\n\n".join([prompt, *(str(cells.pop(name)) for name in ("input", "context") if name in cells)])
    prompt, reply = _parse_turns(prompt), _parse_turns(reply)
    is_plain = not isinstance(prompt, list) and (reply == [] or not isinstance(reply, list))
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    reply = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
    return [*({**item, "weight": 0} if isinstance(item, Mapping) else item for item in prompt), *reply], is_plain


def _parse_turns(cell: Any) -> Any:
    """Return the messages in `cell` if it is their JSON, or else `cell`."""
    if isinstance(cell, str) and cell.startswith("[") and '"role"' in cell:
        try:
            items = json.loads(cell)
        except (ValueError, RecursionError):
            return cell
        if all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items):
            return items
    return cell


def _parse_json(value: Any, name: str, expected_type: type) -> Any:
    """Return `value`, decoded if it is JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConversationError(f"'{name}' is not valid JSON ({error}): {reprlib.repr(value)}") from None
    if not isinstance(parsed, expected_type):
        expected = "a list" if expected_type is list else "an object"
        raise ConversationError(f"'{name}' should be {expected}, got {reprlib.repr(value)}")
    return parsed


def parse_message(item: Any, number: int, dropped_keys: Collection[str] = ()) -> Message:
    """Return the message `item` with a string as its content. `number` is its position, for errors."""
    if not isinstance(item, Mapping):
        raise ConversationError(f"message {number} should be an object with role and content, got {reprlib.repr(item)}")
    message: dict[Any, Any] = {
        key if KEY_ALIASES.get(key) in item else KEY_ALIASES.get(key, key): value
        for key, value in item.items()
        if value not in (None, "", []) and key not in dropped_keys
    }
    key_names = ", ".join(map(str, item))
    if not isinstance(role := message.get("role"), str):
        raise ConversationError(f"message {number} has no role: its keys are {key_names}")
    message["role"] = ROLE_ALIASES.get(role.lower(), role.lower())
    if message["role"] == "user" and item.get("content") is None and item.get("value") is None:
        raise ConversationError(f"the content of message {number} is missing or null: its keys are {key_names}")
    if role.lower() == "function_call" and "tool_calls" not in message:
        message["tool_calls"] = _parse_function_calls(message.pop("content", ""), number)
    message["content"] = _join_content(message.get("content", ""), number)
    if reasoning := next((message[key] for key in REASONING_KEYS if key in message), None):
        message |= dict.fromkeys(REASONING_KEYS[:2], reasoning)
    if calls := _parse_json(message.pop("tool_calls", []), "tool_calls", list):
        message["tool_calls"] = list(map(_parse_tool_call, calls))
    return message


def _join_content(content: Any, number: int) -> str:
    """Return a string, a number or OpenAI's list of text parts as one string."""
    if isinstance(content, str) or type(content) in (int, float):
        return str(content)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ConversationError(f"the content of message {number} should be text, got {reprlib.repr(content)}")


def _parse_function_calls(content: Any, number: int) -> list[dict[str, Any]]:
    """Return the content of ShareGPT's role `function_call`, one call or a list of them, as OpenAI's `tool_calls`."""
    is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
    parsed = _parse_json(content, f"function_call of message {number}", list if is_list else dict)
    return [{"type": "function", "function": call} for call in (parsed if is_list else [parsed])]


def _parse_tool_call(call: Any) -> dict[str, Any]:
    """Return `call` with its arguments as an object, as templates expect. OpenAI's format has them as JSON text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ConversationError(f"a tool call should have a function with a name, got {reprlib.repr(call)}")
    function = {**function, "arguments": _parse_json(function.get("arguments") or {}, "arguments", dict)}
    return {**call, "function": function} if "function" in call else function


def _pop_weight(message: Message, number: int) -> bool:
    """Remove OpenAI's key `weight`, and return whether the message may be learned."""
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise ConversationError(f"the weight of message {number} should be 0 or 1, got {weight!r}")
    return bool(weight)
