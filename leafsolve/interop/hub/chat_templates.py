"""Reads a model's chat templates, from the files in which versions of transformers save them."""

from typing import Literal

from leafsolve.base.errors import InputError, require_file
from leafsolve.data.sequences.chat_template import ChatTemplate
from leafsolve.interop.hub.repository import MAX_JSON_BYTES, Repository
from leafsolve.interop.hub.text.tokenizers import CONFIG_FILE

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
NamedTemplates = list[dict[Literal["name", "template"], str]]


def read_chat_template(repository: Repository, special_tokens: dict[str, str]) -> ChatTemplate | None:
    """Return the templates that transformers selects by default, and for a conversation with tools."""
    config = repository.read_settings(CONFIG_FILE)
    repository.ignore_files("additional_chat_templates/*.jinja")  # the others apply only if a caller names them
    sources = _read_template_files(repository)
    if not sources:
        value = config.get("chat_template", None, str | NamedTemplates | dict[str, str] | None) or {}
        if isinstance(value, list):
            value = {entry["name"]: entry["template"] for entry in value}
        sources = {"default": value} if isinstance(value, str) else value
    if "default" not in sources:
        if sources:
            config.reject("chat_template", "no template is named default")
        return None
    return ChatTemplate(source=sources["default"], tool_source=sources.get("tool_use"), special_tokens=special_tokens)


def _read_template_files(repository: Repository) -> dict[str, str]:
    sources = {}
    for name, file_name in TEMPLATE_FILES.items():
        if path := repository.find_file(file_name):
            require_file(path, MAX_JSON_BYTES)
            try:
                sources[name] = path.read_text("utf-8")
            except UnicodeDecodeError as error:
                raise InputError(f"{path}: is not valid UTF-8 ({error})") from error
    return sources
