"""Reads the tokens that a tokenizer matches whole, from the files in which versions of transformers save them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")


class Token(BaseModel):
    """The arguments of the `AddedToken` of the tokenizers library."""

    model_config = ConfigDict(extra="forbid")

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # by default, unless it is special
    special: bool = False
    class_name: Literal["AddedToken"] | None = Field(default=None, alias="__type", exclude=True)


class SpecialTokens:
    """The added tokens of a model, and its special tokens by role.

    Args:
        repository: The model.
        config: Its tokenizer_config.json.
        defaults: The tokens of its tokenizer class, by role.
        serialized_tokens: The `added_tokens` of its tokenizer.json.
        is_serialized: Whether tokenizer.json defines the whole tokenizer, so that its added tokens always apply.
    """

    def __init__(
        self,
        repository: Repository,
        config: Settings,
        defaults: Mapping[str, Token],
        serialized_tokens: Sequence[Mapping[str, Any]],
        is_serialized: bool,
    ) -> None:
        self._defaults = defaults
        self._by_role: dict[str, Token | None] = {}
        self._listed: list[Token] = []
        self._named: dict[str, Token] = {}  # those of the listed ones that have a role of the model's own
        self._added: dict[int, Token] = config.get("added_tokens_decoder", {}, dict[int, Token])
        self._read_special_tokens(config)
        serialized = {
            entry["id"]: Token(**{key: value for key, value in entry.items() if key != "id"})
            for entry in serialized_tokens
        }
        if "added_tokens_decoder" in config:  # which supersedes the files of earlier versions
            repository.ignore_files("special_tokens_map.json", "added_tokens.json")
            self._added = serialized | self._added if is_serialized else self._added
            return
        self._read_special_tokens(repository.read_settings("special_tokens_map.json"))
        special_contents = {token.content for token in self._list_configured_tokens()}
        indices = repository.read_settings("added_tokens.json")
        for content in indices:
            self._added[indices.get(content, 0)] = Token(content=content, special=content in special_contents)
        self._added |= serialized

    def _read_special_tokens(self, settings: Settings) -> None:
        def to_special(token: str | Token, role: str = "") -> Token:
            if isinstance(token, str):
                token = self._defaults.get(role, Token(content="")).model_copy(update={"content": token})
            return token.model_copy(update={"special": True})

        for role in filter(settings.__contains__, ROLES):
            token = settings.get(role, None, str | Token | None)
            self._by_role[role] = to_special(token, role) if token else None
        for key in LIST_KEYS:
            tokens = settings.get(key, None, list[str | Token] | dict[str, str | Token] | None) or []
            self._listed += map(to_special, tokens.values() if isinstance(tokens, dict) else tokens)
            if isinstance(tokens, dict):
                self._named |= {role: to_special(token) for role, token in tokens.items()}

    def _list_configured_tokens(self) -> list[Token]:
        return [*filter(None, map(self._by_role.get, ROLES)), *self._listed]

    def get_content(self, role: str) -> str:
        """Return the text of the token for `role`."""
        return (self._by_role.get(role) or self._defaults[role]).content

    def find_contents(self, tokenizer: Tokenizer) -> dict[str, str]:
        """Return the text of each token that has a role and is in `tokenizer`."""
        tokens = {**self._defaults, **self._by_role, **self._named}
        contents = {role: token.content for role, token in tokens.items() if token}
        return {role: content for role, content in contents.items() if tokenizer.token_to_id(content) is not None}

    def add_to_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Add all tokens, except defaults outside the vocabulary, for which the model has no embedding."""
        from tokenizers import AddedToken

        def add_token(token: Token) -> None:
            is_normalized = not token.special if token.normalized is None else token.normalized
            options: dict[str, Any] = token.model_dump() | {"normalized": is_normalized}
            tokenizer.add_tokens([AddedToken(**options)])

        for _, token in sorted(self._added.items()):
            add_token(token)
        defaults = [
            token
            for role, token in self._defaults.items()
            if role not in self._by_role and tokenizer.token_to_id(token.content) is not None
        ]
        for token in (*self._list_configured_tokens(), *defaults):
            if all(token.content != added.content for added in tokenizer.get_added_tokens_decoder().values()):
                add_token(token)
