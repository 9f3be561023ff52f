"""Tokenizes text, with a tokenizer that is trained once and saved in the model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from leafsolve.base.arrays import Array, Dataset, get_lengths_name, get_segments_name
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, warn
from leafsolve.config import Options
from leafsolve.config.types import NonNegativeInt, PositiveInt
from leafsolve.data.sequences.chat_template import ChatTemplate
from leafsolve.data.sequences.coverage import Coverage, measure_coverage, select_examples
from leafsolve.data.sequences.sampling import SamplingDefaults
from leafsolve.data.sequences.windows import TokenWindows, get_example_texts

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Text = str | tuple[str, str]  # one text, or a pair
TokenType = Literal["characters", "subwords"]

UNKNOWN_TOKEN_ID = 0  # also encodes an empty text, and padding
UNKNOWN_TOKEN = "<unknown>"
TOKENS_INPUT, MASK_INPUT, SEGMENTS_INPUT = "input_ids", "attention_mask", "token_type_ids"  # as in transformers
DEFAULT_VOCABULARY_SIZE = 20_000
MAX_DEFAULT_LENGTH = 2048
MAX_WORD_LENGTH = 64  # characters; training takes quadratic time in the length of a word
MAX_UNREPORTED_UNKNOWN = 0.2  # the fraction of unknown characters in a text to predict or evaluate
ENCODE_BATCH_SIZE = 1024  # texts; the library's encodings take many times the memory of the token IDs


def train_tokenizer(texts: Iterable[str], tokens: TokenType, vocabulary_size: int | None, is_lossless: bool) -> str:
    """Train a byte-pair tokenizer, and return it as JSON.

    Args:
        texts: The training texts.
        tokens: "subwords", or "characters" for a tokenizer without merges.
        vocabulary_size: The maximum number of subwords.
        is_lossless: Whether subwords preserve case and whitespace.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token=UNKNOWN_TOKEN))
    tokenizer.decoder = decoders.Fuse()
    vocabulary_size = vocabulary_size or DEFAULT_VOCABULARY_SIZE
    word_limiter = pre_tokenizers.Split(Regex(rf"[\s\S]{{1,{MAX_WORD_LENGTH}}}"), "isolated")
    if tokens == "characters":
        texts = {character for text in texts for character in set(text)}
        vocabulary_size = 0
    elif is_lossless:
        word_pattern = Regex(r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(word_pattern, "isolated"), word_limiter]
        )
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(), word_limiter]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size, min_frequency=2, special_tokens=[UNKNOWN_TOKEN], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    # Without added tokens, the literal text "<unknown>" is not encoded as the unknown token.
    return json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})


class TextEncoder(Options):
    """Encodes texts as sequences of `length` token IDs."""

    tokenizer: str  # in the JSON format of the `tokenizers` library
    length: PositiveInt
    context_length: PositiveInt | None = None  # of an imported language model, which a fine-tuning `length` keeps
    closing: NonNegativeInt = 0  # the number of final tokens, such as BERT's [SEP], that truncation keeps
    stop: NonNegativeInt | list[NonNegativeInt] | None = None  # the tokens that end generation
    sampling: SamplingDefaults | None = None
    chat_template: ChatTemplate | None = None
    special_tokens: dict[str, str] | None = None  # of an imported language model, by role, such as bos_token
    verbatim: bool | None = None  # whether the tokenizer is that of an imported model, and gets text as it was written
    truncation_side: Literal["left", "right"] | None = None  # if set, the tokenizer truncates, in place of `closing`
    prompt: str | None = None  # is prepended to each text, or to the first of a pair
    split_special_tokens: bool | None = None  # whether the literal text of a special token is ordinary text
    segments: bool | None = None  # whether the token types of the tokenizer are encoded too
    padding_id: NonNegativeInt | None = None  # if set, the arrays of a transformers tokenizer are encoded too

    @cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    @cached_property
    def _truncating_tokenizer(self) -> Tokenizer:
        """A second instance, since truncation is a state of the tokenizer."""
        return self._load_tokenizer()

    def _load_tokenizer(self) -> Tokenizer:
        from tokenizers import Tokenizer

        try:
            tokenizer: Tokenizer = Tokenizer.from_str(self.tokenizer)
        except Exception as error:  # the library raises no more specific class
            raise InputError(f"the model's tokenizer is corrupt ({error})") from error
        tokenizer.encode_special_tokens = bool(self.split_special_tokens)
        return tokenizer

    @property
    def vocabulary_size(self) -> int:
        return int(self.loaded_tokenizer.get_vocab_size())

    @property
    def stop_ids(self) -> list[int]:
        return [self.stop] if isinstance(self.stop, int) else self.stop or []

    @property
    def max_length(self) -> int:
        """The number of positions that the model has been trained on, before or during fine-tuning."""
        return max(self.length, self.context_length or 0)

    @property
    def all_special_tokens(self) -> dict[str, str]:
        """`special_tokens`, with those that the chat template reads."""
        return (self.special_tokens or {}) | (self.chat_template.special_tokens if self.chat_template else {})

    def decode_token(self, token_id: int) -> str:
        """Return the text of one token."""
        return str(self.loaded_tokenizer.decode([token_id], skip_special_tokens=False))

    def _prepare_text(self, text: Text) -> Text:
        if isinstance(text, str):
            return replace_surrogates((self.prompt or "") + text)
        return replace_surrogates((self.prompt or "") + text[0]), replace_surrogates(text[1])

    def iterate_encodings(self, texts: Sequence[Text], with_offsets: bool = False) -> Iterator[Encoding]:
        """Yield the tokenizer's encoding of each text, without truncation or padding."""
        encode = self.loaded_tokenizer.encode_batch if with_offsets else self.loaded_tokenizer.encode_batch_fast
        for start in range(0, len(texts), ENCODE_BATCH_SIZE):
            yield from encode(list(map(self._prepare_text, texts[start : start + ENCODE_BATCH_SIZE])))

    def encode_texts(self, texts: Sequence[Text]) -> list[Array]:
        """Return the token IDs of each text, without truncation or padding."""
        return [np.array(encoding.ids, np.int32) for encoding in self.iterate_encodings(texts)]

    def measure_coverage(self, texts: Sequence[str]) -> Coverage:
        """Return how much of `texts` the tokenizer loses."""
        return measure_coverage(self.loaded_tokenizer, texts)

    def warn_if_unknown(self, dataset: Dataset) -> None:
        """Warn if much of the text of `dataset` is in a script that the tokenizer lacks."""
        if loss := self.measure_coverage(get_example_texts(dataset)[:100]).describe_loss(MAX_UNREPORTED_UNKNOWN):
            warn(f"{dataset.source}: the model's tokenizer {loss}")

    def estimate_length(self, texts: Sequence[Text]) -> int:
        """Return a sequence length, a multiple of 8, that fits at least 99% of `texts`."""
        token_counts = list(map(len, self.encode_texts(texts[:: len(texts) // 5000 + 1])))
        percentile = np.quantile(token_counts, 0.99)
        length = max(token_counts) if max(token_counts) < 2 * percentile else percentile
        return int(np.clip(length, 1, MAX_DEFAULT_LENGTH) + 7) // 8 * 8

    def _truncate_text(self, text: Text, encoding: Encoding) -> tuple[list[int], list[int]]:
        """Return at most `length` token IDs of `text`, whose whole `encoding` is given, and their token types."""
        if len(encoding) > self.length and self.truncation_side:
            self._truncating_tokenizer.enable_truncation(self.length, direction=self.truncation_side)
            (encoding,) = self._truncating_tokenizer.encode_batch_fast([self._prepare_text(text)])
        token_ids = encoding.ids or [UNKNOWN_TOKEN_ID]
        if len(token_ids) > self.length:
            token_ids = token_ids[: self.length - self.closing] + token_ids[len(token_ids) - self.closing :]
        return token_ids, (encoding.type_ids or [0])[: self.length]

    def _warn_if_truncated(self, token_counts: Array, source_name: str) -> None:
        if (truncated := np.flatnonzero(token_counts > self.length)).size:
            side = "last" if self.truncation_side == "left" else "first"
            warn(
                f"{source_name}: the model reads the {side} {self.length:,} tokens of a text, which truncates "
                f"{format_count(len(truncated), 'text')}: row {truncated[0] + 1} has {token_counts[truncated[0]]:,}"
            )

    def encode_padded(self, texts: Sequence[Text], name: str, source_name: str) -> dict[str, TokenWindows | Array]:
        """Return `texts` as the padded array `name`, its lengths and its segments. Warnings name `source_name`."""
        token_counts, sequences, segments = [], [], []
        for text, encoding in zip(texts, self.iterate_encodings(texts), strict=True):
            token_ids, token_types = self._truncate_text(text, encoding)
            token_counts.append(len(encoding))
            sequences.append(np.array(token_ids, np.int32))
            if self.segments:
                segments.append(np.array(token_types, np.int32))
        self._warn_if_truncated(np.array(token_counts), source_name)
        lengths = np.array(list(map(len, sequences)), np.int32)
        starts = np.cumsum(lengths) - lengths
        examples = select_examples([text if isinstance(text, str) else "\n".join(text) for text in texts])
        tokens = TokenWindows(np.concatenate(sequences), starts, self.length, lengths, examples)
        create_annotations = partial(TokenWindows, starts=starts, size=self.length, lengths=lengths, holds_tokens=False)
        arrays: dict[str, TokenWindows | Array] = {name: tokens, get_lengths_name(name): lengths}
        if self.segments:
            arrays[get_segments_name(name)] = create_annotations(np.concatenate(segments))
        if self.padding_id is not None:
            arrays[TOKENS_INPUT] = replace(tokens, padding=self.padding_id)
            arrays[MASK_INPUT] = create_annotations(np.ones(1, np.int32))
            arrays |= {SEGMENTS_INPUT: arrays[get_segments_name(name)]} if self.segments else {}
        return arrays


def fit_text_encoder(
    texts: Sequence[str], tokens: TokenType | None, vocabulary_size: int | None, length: int | None
) -> TextEncoder:
    """Return an encoder for the `texts` of a table. The other arguments are the `data` options of those names."""
    tokenizer = train_tokenizer(map(replace_surrogates, texts), tokens or "subwords", vocabulary_size, False)
    encoder = TextEncoder(tokenizer=tokenizer, length=length or 1)
    encoder.length = length or encoder.estimate_length(texts)
    return encoder


def replace_surrogates(text: str) -> str:
    """Return `text` with a question mark for each lone surrogate, which a tokenizer rejects."""
    return text if text.isascii() else text.encode(errors="replace").decode()
