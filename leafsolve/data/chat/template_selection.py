"""Chooses the template that a run trains with: that of `data.chat_template`, the model's own, or a plain one."""

import json
import os
from datetime import date
from pathlib import Path

from leafsolve.base.errors import OptionError
from leafsolve.data.sequences.chat_template import ChatTemplate, ConversationError
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.tables.decoding import read_text

# For a model without a template: the prompt, the completion and the end-of-text token, with nothing between them.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
PROBE_REPLY = "QZXREPLYXZQ"
MISSING_TEMPLATE_HINT = (
    "the model has no chat template: use its instruction-tuned variant, set data.chat_template to a .jinja file or a "
    "tokenizer_config.json, or give prompt and completion as two strings"
)


def apply_template(encoder: TextEncoder, path: str | None) -> TextEncoder:
    """Return `encoder` with the template in the file `path`, or else its own, with today's date if it reads that."""
    template, stop = encoder.chat_template, encoder.stop
    if path or not template:
        special_tokens = template.special_tokens if template else _get_special_tokens(encoder)
        source = _read_template(Path(path)) if path else PLAIN_TEMPLATE
        if not path and (start_text := _get_start_text(encoder)):
            source, special_tokens = "{{ bos_token }}" + source, special_tokens | {"bos_token": start_text}
        template = ChatTemplate(source=source, special_tokens=special_tokens)
        stop = _list_stop_ids(encoder, template) or None
    reads_date = "strftime_now" in template.source + (template.tool_source or "")
    template = template.model_copy(update={"date": date.today().isoformat() if reads_date else None})
    return encoder.model_copy(update={"chat_template": template, "stop": stop})


def _list_stop_ids(encoder: TextEncoder, template: ChatTemplate) -> list[int]:
    """Return the stop tokens of `encoder`, and the special token with which `template` ends a reply, if new."""
    try:
        text = template.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": PROBE_REPLY}])
    except ConversationError:  # loading reports it with the lines
        return encoder.stop_ids
    tokenizer = encoder.loaded_tokenizer
    special_ids = {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    end_ids = tokenizer.encode(text.partition(PROBE_REPLY)[2], add_special_tokens=False).ids
    if not set(end_ids).isdisjoint(encoder.stop_ids):
        return encoder.stop_ids
    return encoder.stop_ids + [token_id for token_id in end_ids if token_id in special_ids][:1]


def _read_template(path: Path) -> str:
    """Return the Jinja text in `path`, or the key `chat_template` of a JSON file."""
    if not os.path.isfile(path):
        raise OptionError(
            f"chat_template should be the path of a file, but there is no {str(path)[:200]!r}", "chat_template"
        )
    text = read_text(path, None).text
    if path.suffix.lower() != ".json":
        return text
    try:
        source = json.loads(text)["chat_template"]
        return (
            source if isinstance(source, str) else {item["name"]: str(item["template"]) for item in source}["default"]
        )
    except (ValueError, KeyError, TypeError):
        raise OptionError(f"{path}: expected a JSON object with a default chat_template", "chat_template") from None


def _get_special_tokens(encoder: TextEncoder) -> dict[str, str]:
    """Return the special tokens by name. Without a record of them, `eos_token` is the first stop token."""
    stop_tokens = {"eos_token": encoder.decode_token(encoder.stop_ids[0])} if encoder.stop_ids else {}
    return stop_tokens | (encoder.special_tokens or {})


def _get_start_text(encoder: TextEncoder) -> str:
    """Return the tokens that the tokenizer puts before a text, such as Llama's `<s>`."""
    encoding = encoder.loaded_tokenizer.encode("a")
    return "".join(encoding.tokens[: encoding.special_tokens_mask.index(0)])
