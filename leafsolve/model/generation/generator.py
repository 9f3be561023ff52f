"""Generates the continuation of a text, or the reply to a conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn
from leafsolve.data.chat.encoding import encode_prompt
from leafsolve.data.sequences.text import UNKNOWN_TOKEN, UNKNOWN_TOKEN_ID, TextEncoder
from leafsolve.model.generation.decoder import Decoder
from leafsolve.model.generation.sampling import Sampler, require_count
from leafsolve.model.generation.streaming import decode_tokens, truncate_at_stop
from leafsolve.net.net import Net

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]  # a text, messages, or a row of chat data


class TextGenerator:
    """Encodes prompts for `net` with `encoder`, and samples and decodes the tokens that follow them."""

    def __init__(self, net: Net, encoder: TextEncoder) -> None:
        if len(net.graph.output_shape) != 3 or net.graph.output_shape[2:] != net.graph.input_shapes["data"][1:]:
            raise InputError(
                f"the net should give logits for each of {net.graph.input_shapes['data'][-1]} positions, "
                f"but its output has shape {net.graph.output_shape[1:]}"
            )
        self.encoder = encoder
        self.decoder = Decoder(net, encoder.length, encoder.vocabulary_size)
        self._has_unknown_token = encoder.loaded_tokenizer.id_to_token(UNKNOWN_TOKEN_ID) == UNKNOWN_TOKEN
        self._first_token = UNKNOWN_TOKEN_ID + 1 if self._has_unknown_token else 0  # that may be generated
        # An imported model may sample the rows that pad its vocabulary, as in transformers. They decode to no text.
        self._end_token = None if encoder.verbatim else encoder.vocabulary_size

    def is_chat(self, raw: bool) -> bool:
        """Return whether a prompt is rendered with a chat template, given the argument `raw`."""
        return self.encoder.chat_template is not None and not raw

    def generate_text(
        self, prompt: Prompt, length: int, seed: int, system: str | None, stop: str | Iterable[str], raw: bool,
        **sampling: float | None,
    ) -> Iterator[str]:  # fmt: skip
        """Validate the arguments of `Model.generate`, and return an iterator over the pieces of its result."""
        require_count("length", length)
        require_count("seed", seed)
        sampler = self._create_sampler(**sampling)
        stop_strings = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stop_strings):
            raise InputError(f"stop should hold non-empty strings, but is {stop_strings}")
        if is_chat := self.is_chat(raw):
            tokens = self._encode_conversation(prompt, system)
        elif isinstance(prompt, str) and system is None:
            tokens = self._encode_text(prompt)
        else:
            subject = "a list of messages" if system is None else "system"
            cause = "raw disables" if self.encoder.chat_template else "this model lacks"
            raise InputError(f"{subject} requires a chat template, which {cause}: pass the whole text as the prompt")
        sampled_tokens = self._sample_tokens(list(tokens), length, sampler, np.random.default_rng(seed), is_chat)
        pieces = decode_tokens(self.encoder.loaded_tokenizer, sampled_tokens, [] if is_chat else tokens, is_chat)
        return truncate_at_stop(pieces, stop_strings)

    def generate_greedy_reply(self, tokens: list[int], length: int) -> tuple[str, int]:
        """Return the reply of up to `length` tokens to the encoded conversation `tokens`, and its token count."""
        sampler = self._create_sampler(temperature=0)
        reply = list(self._sample_tokens(list(tokens), length, sampler, np.random.default_rng(0), is_chat=True))
        return "".join(decode_tokens(self.encoder.loaded_tokenizer, iter(reply), [], True)), len(reply)

    def _create_sampler(self, **sampling: float | None) -> Sampler:
        """Return the sampler with the model's defaults for the arguments that are None or absent."""
        options = self.encoder.sampling.model_dump(exclude_none=True) if self.encoder.sampling else {}
        options.update((name, value) for name, value in sampling.items() if value is not None)
        return Sampler(**options)

    def _encode_conversation(self, prompt: Prompt, system: str | None) -> list[int]:
        """Return the tokens of the messages, up to the start of the reply."""
        if not prompt:
            raise InputError("the prompt is empty: pass a user's message, or use raw to generate from no text")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokens = encode_prompt(self.encoder, messages, system)
        if len(tokens) > self.encoder.length:
            raise InputError(
                f"the conversation has {len(tokens):,} tokens, "
                f"but the model's context holds {self.encoder.length:,}: shorten it"
            )
        return tokens

    def _encode_text(self, prompt: str) -> list[int]:
        """Return the tokens of `prompt`. An empty one becomes a stop token or a newline."""
        encoder, tokenizer = self.encoder, self.encoder.loaded_tokenizer
        if not encoder.verbatim:
            prompt = prompt.replace("\r\n", "\n")
        if self._has_unknown_token:
            for character in prompt:
                if tokenizer.token_to_id(character) is None:
                    raise InputError(f"the prompt holds {character!r}, which the model's training text did not")
        tokens: list[int] = encoder.encode_texts([prompt])[0].tolist()
        if len(tokens) > encoder.length and not self.decoder.has_unlimited_context:
            warn(f"the prompt has {len(tokens):,} tokens, and the model reads only the last {encoder.length:,}")
        return tokens or encoder.stop_ids[:1] or [tokenizer.token_to_id("\n") or self._first_token]

    def _sample_tokens(
        self, tokens: list[int], length: int, sampler: Sampler, generator: np.random.Generator, is_chat: bool
    ) -> Iterator[int]:
        """Yield up to `length` tokens, and append them to `tokens`. A reply ends where the context does."""
        count = min(length, self.encoder.length + 1 - len(tokens)) if is_chat else length
        for all_logits in self.decoder.iterate_logits(tokens, count):
            logits = sampler.apply_penalty(all_logits, tokens)[self._first_token : self._end_token]
            token = self._first_token + sampler.sample_token(logits, generator)
            if token in self.encoder.stop_ids:
                return
            tokens.append(token)
            yield token
        if count < length:
            warn(f"the reply is incomplete: the conversation fills the context of {self.encoder.length:,} tokens")
