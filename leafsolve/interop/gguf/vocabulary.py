"""Writes a tokenizer as a GGUF vocabulary.

llama.cpp implements a fixed set of tokenizers, so a tokenizer must equal one of those.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from gguf import GGUFWriter, TokenType

from leafsolve.base.errors import InputError

Definition = Mapping[str, Any]  # a tokenizer or one of its components, in the JSON format of the `tokenizers` library

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
SPACE_SYMBOL = "\u2581"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_PATTERN = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_PUNCTUATION}|\s+(?!\S)|\s+"
DIGIT_PATTERN = r"\p{N}"
# llama.cpp's name of each byte-level pre-tokenizer, by the patterns that split the text in turn.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (GPT2_PATTERN,): "gpt-2",
    (DIGIT_PATTERN, GPT2_PATTERN): "smollm",
    (rf"{_CONTRACTIONS}|{_PREFIX}\p{{L}}+|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_CONTRACTIONS}|{_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_SPACES}",): "tekken",
}
NFC_KEY, PREPEND_SCHEME_KEY = "tokenizer.ggml.normalizer.nfc", "tokenizer.ggml.metaspace.prepend_scheme"


def _create_error(name: str, component: object) -> InputError:
    return InputError(
        f"GGUF cannot hold this tokenizer: llama.cpp has no equivalent of its {name} "
        f"{json.dumps(component, ensure_ascii=False)}. Use --format hub"
    )


def _list_steps(component: Definition | None) -> list[Definition]:
    """Return the steps of a normalizer or a pre-tokenizer, which may be a nested sequence."""
    if not component or component["type"] != "Sequence":
        return [component] if component else []
    children = component.get("pretokenizers", component.get("normalizers"))
    return [step for child in children for step in _list_steps(child)]


def _list_split_patterns(step: Definition) -> list[str]:
    """Return the regular expressions whose matches the byte-level pre-tokenizer `step` isolates."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_PATTERN] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT_PATTERN]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    raise _create_error("pre-tokenizer", step)


def _add_byte_level_model(writer: GGUFWriter, tokenizer: Definition) -> None:
    steps = _list_steps(tokenizer["pre_tokenizer"])
    name = PRE_TOKENIZERS.get(tuple(pattern for step in steps for pattern in _list_split_patterns(step)))
    if not name:
        raise _create_error("pre-tokenizer", steps)
    if normalizers := _list_steps(tokenizer["normalizer"]):
        if normalizers != [{"type": "NFC"}]:
            raise _create_error("normalizer", normalizers)
        writer.add_bool(NFC_KEY, True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp requires a merge. No byte-level token holds a tab, so the substitute never applies.
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]] or ["\t \t"])


def _get_prepend_scheme(tokenizer: Definition) -> str:
    """Return before which of the texts between special tokens a SentencePiece tokenizer puts a space."""
    replacement = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL}
    steps = _list_steps(tokenizer["normalizer"]) + _list_steps(tokenizer["pre_tokenizer"])
    match steps:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": str(scheme)}]:
            return scheme
        case [{"type": "Prepend", "prepend": "\u2581"}, step] if step == replacement:
            return "always"
        case [step] if step == replacement:
            return "never"
    raise _create_error("normalizer and pre-tokenizer", steps)


def _add_sentencepiece_model(writer: GGUFWriter, tokenizer: Definition, tokens: list[str]) -> None:
    """llama.cpp merges the pair whose result has the highest score, so a score is the negated rank of a merge."""
    merges = tokenizer["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scheme = _get_prepend_scheme(tokenizer)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(scheme != "never")
    writer.add_string(PREPEND_SCHEME_KEY, scheme)


def _list_tokens(tokenizer: Definition, token_count: int) -> list[tuple[str, TokenType]]:
    """Return the text and type of each of `token_count` IDs. An ID that the tokenizer lacks is unused."""
    model = tokenizer["model"]
    tokens = {
        index: (text, TokenType.BYTE if model["byte_fallback"] and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL)
        for text, index in model["vocab"].items()
    }
    for token in tokenizer["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise _create_error("added token, which has lstrip, rstrip or single_word:", token["content"])
        tokens[token["id"]] = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if model["unk_token"] in model["vocab"]:
        tokens[model["vocab"][model["unk_token"]]] = model["unk_token"], TokenType.UNKNOWN
    if len(tokens) > token_count:
        raise InputError(f"the tokenizer has {len(tokens):,} tokens, but the embedding only {token_count:,}")
    return [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(token_count)]


def add_vocabulary(writer: GGUFWriter, tokenizer: Definition, token_count: int) -> None:
    """Add `tokenizer` to `writer`, for an embedding of `token_count` rows."""
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise _create_error("model", model["type"])
    if options := {key: model[key] for key in ("continuing_subword_prefix", "end_of_word_suffix") if model[key]}:
        raise _create_error("model options", options)
    texts, types = map(list, zip(*_list_tokens(tokenizer, token_count), strict=True))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    if any(step["type"] == "ByteLevel" for step in _list_steps(tokenizer["pre_tokenizer"])):
        _add_byte_level_model(writer, tokenizer)
    elif model["byte_fallback"]:
        _add_sentencepiece_model(writer, tokenizer, texts)
    else:
        raise _create_error("encoding, which is", "neither byte-level nor with byte_fallback")
