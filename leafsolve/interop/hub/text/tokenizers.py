"""Builds a hub model's tokenizer as transformers does: a tokenizer class takes only the vocabulary from its files."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import PositiveFloat

from leafsolve.base.errors import InputError
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.text.special_tokens import SpecialTokens, Token

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CONFIG_FILE = "tokenizer_config.json"
SERIALIZED_FILE = "tokenizer.json"
SERIALIZED_CLASS_NAMES = ("PreTrainedTokenizer", "TokenizersBackend")  # which take tokenizer.json as it is
NO_EFFECT_KEYS = (
    # Provenance
    *("name_or_path", "_name_or_path", "_commit_hash", "is_local", "local_files_only", "from_slow", "use_fast"),
    *("special_tokens_map_file", "tokenizer_file", "full_tokenizer_file", "vocab_file", "merges_file", "backend"),
    # Decoding, chat and padding, which is masked
    *("clean_up_tokenization_spaces", "errors", "chat_template", "padding_side", "pad_to_multiple_of"),
    *("pad_token_type_id", "spaces_between_special_tokens", "response_schema", "response_template"),
    # The arguments of the last call before saving, which later calls do not inherit
    *("max_length", "stride", "truncation_strategy", "truncation", "padding"),
    # Options of the Python tokenizers, which transformers no longer has
    *("do_basic_tokenize", "never_split", "sp_model_kwargs", "keep_accents", "use_default_system_prompt", "vocab_size"),
    # Options that only some classes read
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "trim_offsets", "legacy"),
)
QWEN_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _configure_word_piece(tokenizer: Tokenizer, config: Settings, tokens: SpecialTokens) -> None:
    from tokenizers import decoders, normalizers, pre_tokenizers

    tokenizer.model.unk_token = tokens.get_content("unk_token")
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents", None, bool | None),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def _configure_byte_level(tokenizer: Tokenizer, config: Settings, tokens: SpecialTokens) -> None:
    from tokenizers import decoders, pre_tokenizers

    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    tokenizer.decoder = decoders.ByteLevel()


def _configure_qwen(tokenizer: Tokenizer, config: Settings, tokens: SpecialTokens) -> None:
    from tokenizers import decoders

    _reset_byte_pair_model(tokenizer, byte_fallback=False)
    adds_space = bool(config.get("add_prefix_space", None, bool | None))
    tokenizer.normalizer, tokenizer.pre_tokenizer = _create_qwen_steps(adds_space)
    tokenizer.decoder = decoders.ByteLevel()


def _create_qwen_steps(adds_space: bool) -> tuple[Any, Any]:
    """Return the normalizer and the pre-tokenizer of Qwen2Tokenizer."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    splitter = pre_tokenizers.Split(Regex(QWEN_WORD_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    return normalizers.NFC(), pre_tokenizers.Sequence([splitter, byte_level])


def is_qwen_tokenizer(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` has the normalizer and the pre-tokenizer of Qwen2Tokenizer."""
    steps = zip((tokenizer.normalizer, tokenizer.pre_tokenizer), _create_qwen_steps(False), strict=True)
    return all(step is not None and step.__getstate__() == expected.__getstate__() for step, expected in steps)


def _configure_llama(tokenizer: Tokenizer, config: Settings, tokens: SpecialTokens) -> None:
    from tokenizers import decoders, pre_tokenizers

    _reset_byte_pair_model(tokenizer, byte_fallback=True)
    adds_space = config.get("add_prefix_space", None, bool | None) is not False
    scheme = "always" if config.get("legacy", None, bool | None) else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme if adds_space else "never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)


def _reset_byte_pair_model(tokenizer: Tokenizer, byte_fallback: bool) -> None:
    model = tokenizer.model
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token = model.dropout = None
    model.ignore_merges = False


def _configure_unigram(tokenizer: Tokenizer, config: Settings, tokens: SpecialTokens) -> None:
    from tokenizers import decoders, normalizers, pre_tokenizers

    steps = _list_normalizers(tokenizer)
    tokenizer.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    scheme = "always" if config.get("add_prefix_space", True) else "never"
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _list_normalizers(tokenizer: Tokenizer) -> list[Any]:
    from tokenizers import normalizers

    normalizer: Any = tokenizer.normalizer
    is_sequence = isinstance(normalizer, normalizers.Sequence)
    return list(normalizer) if is_sequence else [normalizer] if normalizer else []


def _create_tokens(**contents: str) -> dict[str, Token]:
    return {f"{role}_token": Token(content=content, special=True) for role, content in contents.items()}


class TokenizerClass(NamedTuple):
    model_type: str  # in the tokenizers library
    configure: Callable[[Tokenizer, Settings, SpecialTokens], None]
    tokens: Mapping[str, Token]  # by role
    pair_template: str = ""
    delimiter_roles: tuple[str, str] = ("cls_token", "sep_token")  # of {0} and {1} in the template
    has_token_types: bool = False


BERT_TOKENIZER = TokenizerClass(
    "WordPiece",
    _configure_word_piece,
    _create_tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    "{0} $A {1} $B:1 {1}:1",
    has_token_types=True,
)
ROBERTA_TOKENS = _create_tokens(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
ROBERTA_TEMPLATE = "{0} $A {1} {1} $B:0 {1}"
MPNET_TOKENS = _create_tokens(unk="[UNK]") | {"mask_token": Token(content="<mask>", lstrip=True, special=True)}
END_OF_TEXT = "<|endoftext|>"
TOKENIZER_CLASSES = {
    "BertTokenizer": BERT_TOKENIZER,
    "DistilBertTokenizer": BERT_TOKENIZER._replace(has_token_types=False),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _configure_word_piece, ROBERTA_TOKENS | MPNET_TOKENS, ROBERTA_TEMPLATE
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _configure_byte_level, ROBERTA_TOKENS, ROBERTA_TEMPLATE),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _configure_unigram, ROBERTA_TOKENS, ROBERTA_TEMPLATE, ("bos_token", "eos_token")
    ),
    "GPT2Tokenizer": TokenizerClass(
        "BPE", _configure_byte_level, _create_tokens(bos=END_OF_TEXT, eos=END_OF_TEXT, unk=END_OF_TEXT)
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", _configure_qwen, _create_tokens(eos=END_OF_TEXT, unk=END_OF_TEXT, pad=END_OF_TEXT)
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _configure_llama, _create_tokens(bos="<s>", eos="</s>", unk="<unk>")),
}


class ModelTokenizer(NamedTuple):
    """A tokenizer without padding and truncation, and the settings that transformers applies when it calls it."""

    backend: Tokenizer
    max_length: float
    truncation_side: str
    has_token_types: bool
    special_tokens: dict[str, str]  # by role

    def enable_lower_case(self) -> None:
        """Convert text to lower case before any other normalization."""
        from tokenizers import normalizers

        steps = _list_normalizers(self.backend)
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            self.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])

    def create_encoder(self, **options: Any) -> TextEncoder:
        """Return an encoder with `options` that gets text as it was written."""
        splits = self.backend.encode_special_tokens or None
        return TextEncoder(tokenizer=self.backend.to_str(), verbatim=True, split_special_tokens=splits, **options)


def load_tokenizer(repository: Repository, default_class_name: str, overrides_class: bool = False) -> ModelTokenizer:
    """Return the model's tokenizer.

    `default_class_name` is the one of its architecture. If `overrides_class`, it replaces the one that the model names.
    """
    config = repository.read_settings(CONFIG_FILE)
    config.ignore(*NO_EFFECT_KEYS)
    config.require("init_inputs", [])
    config.require("model_specific_special_tokens", {})
    config.require("fix_mistral_regex", False, None)
    repository.ignore_files("chat_template.jinja")
    tokenizer_class = _select_class(repository, config, default_class_name, overrides_class)
    file_class = tokenizer_class or TOKENIZER_CLASSES.get(default_class_name)
    tokenizer, serialized = _read_vocabulary(repository, file_class)
    if tokenizer_class is TOKENIZER_CLASSES["LlamaTokenizer"] and _is_byte_level(serialized):
        tokenizer_class = None  # transformers corrects this class, which models derived from Llama 3 name
    if tokenizer_class and (model_type := type(tokenizer.model).__name__) != tokenizer_class.model_type:
        config.reject("tokenizer_class", f"{SERIALIZED_FILE} has a {model_type} model")
        tokenizer_class = None
    for key in ("add_bos_token", "add_eos_token"):  # the template in tokenizer.json supersedes them
        config.require(key, False, None, *([True] if serialized else []))

    defaults = tokenizer_class.tokens if tokenizer_class else {}
    tokens = SpecialTokens(repository, config, defaults, serialized.get("added_tokens", []), not tokenizer_class)
    if tokenizer_class:
        tokenizer_class.configure(tokenizer, config, tokens)
    tokens.add_to_tokenizer(tokenizer)
    if tokenizer_class and tokenizer_class.pair_template:
        _set_templates(tokenizer, tokenizer_class, tokens)
    tokenizer.encode_special_tokens = config.get("split_special_tokens", False)

    has_types = bool(file_class and file_class.has_token_types)
    has_types = has_types and bool(tokenizer_class or not repository.has_file(CONFIG_FILE))
    input_names = config.get("model_input_names", ["token_type_ids"] if has_types else [], list[str])
    legacy_length = config.get("max_len", None, PositiveFloat | None)
    max_length = config.get("model_max_length", legacy_length, PositiveFloat | None) or float("inf")
    saved_side = (serialized.get("truncation") or {}).get("direction", "right").lower()
    side = config.choose("truncation_side", saved_side, {"left": "left", "right": "right"})
    return ModelTokenizer(tokenizer, max_length, side, "token_type_ids" in input_names, tokens.find_contents(tokenizer))


def _is_byte_level(serialized: Mapping[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps([serialized.get("pre_tokenizer"), serialized.get("decoder")])


def _select_class(
    repository: Repository, config: Settings, default_name: str, overrides_class: bool
) -> TokenizerClass | None:
    """Return the class that the model names, or None if tokenizer.json defines the whole tokenizer."""
    model_name = repository.config.get("tokenizer_class", None, str | None)
    name = (config.get("tokenizer_class", None, str | None) or model_name or default_name).removesuffix("Fast")
    if overrides_class:
        return TOKENIZER_CLASSES.get(default_name)
    if name not in (*TOKENIZER_CLASSES, *SERIALIZED_CLASS_NAMES):
        settings = config if "tokenizer_class" in config else repository.config
        settings.reject("tokenizer_class", f"supported: {', '.join(TOKENIZER_CLASSES)}, PreTrainedTokenizerFast")
    if not repository.has_file(SERIALIZED_FILE):
        return TOKENIZER_CLASSES.get(name, TOKENIZER_CLASSES.get(default_name))
    return TOKENIZER_CLASSES.get(name) if repository.has_file(CONFIG_FILE) else None


def _read_vocabulary(
    repository: Repository, tokenizer_class: TokenizerClass | None
) -> tuple[Tokenizer, dict[str, Any]]:
    """Return a tokenizer without added tokens, padding and truncation, and the content of tokenizer.json, if any."""
    from tokenizers import Tokenizer, models

    model_type = tokenizer_class.model_type if tokenizer_class else ""
    vocabulary_files = {"WordPiece": ["vocab.txt"], "BPE": ["vocab.json", "merges.txt"]}.get(model_type)
    is_serialized = repository.has_file(SERIALIZED_FILE) or not vocabulary_files
    file_names = vocabulary_files if vocabulary_files and not is_serialized else [SERIALIZED_FILE]
    paths = [path for name in file_names if (path := repository.find_file(name))]
    if len(paths) < len(file_names):
        expected = " or ".join(dict.fromkeys([SERIALIZED_FILE, " with ".join(file_names)]))
        raise InputError(f"{repository.name}: has no valid {expected}: save the tokenizer with transformers")
    try:
        if not is_serialized:
            return Tokenizer(getattr(models, model_type).from_file(*map(str, paths))), {}
        repository.ignore_files("vocab.txt", "vocab.json", "merges.txt", "unigram.json", "dict.txt")
        repository.ignore_files("*.model", "tokenizer.model.v*", "tekken.json")
        serialized = json.loads(paths[0].read_bytes())
        stripped = serialized | {"added_tokens": [], "padding": None, "truncation": None}
        return Tokenizer.from_str(json.dumps(stripped)), serialized
    except Exception as error:  # tokenizers raises no more specific type
        raise InputError(f"{repository.name}: has no valid {' with '.join(file_names)} ({error})") from error


def _set_templates(tokenizer: Tokenizer, tokenizer_class: TokenizerClass, tokens: SpecialTokens) -> None:
    """Make `tokenizer` put its delimiters around a text or a pair."""
    from tokenizers import processors

    delimiters = list(map(tokens.get_content, tokenizer_class.delimiter_roles))
    tokenizer.add_special_tokens([content for content in delimiters if tokenizer.token_to_id(content) is None])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="{} $A {}".format(*delimiters),
        pair=tokenizer_class.pair_template.format(*delimiters),
        special_tokens=[(content, tokenizer.token_to_id(content)) for content in dict.fromkeys(delimiters)],
    )
