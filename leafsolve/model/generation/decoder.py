"""Computes the logits of each next token, from a cache if the net allows one."""

from collections.abc import Iterator

import numpy as np

from leafsolve.base.arrays import POSITIONS_NAME, Array, Dataset
from leafsolve.base.errors import InputError, is_built_in
from leafsolve.compiler.layout import next_power_of_two
from leafsolve.layers import Attention, PositionEmbedding
from leafsolve.layers.losses import Criterion
from leafsolve.model.generation.cached_passes import CachedPasses
from leafsolve.net.bucketing import is_causal
from leafsolve.net.net import Net

CACHE_TOLERANCE = 1e-3  # relative to the standard deviation of the logits
MIN_CACHE_CAPACITY = 1024  # each capacity has its own programs


class Decoder:
    """If all layers are causal, they cache their keys, values or states. Otherwise each token takes a full pass.

    Args:
        net: The language model.
        context_length: The number of tokens that it can read.
        vocabulary_size: The number of tokens of its tokenizer.
    """

    def __init__(self, net: Net, context_length: int, vocabulary_size: int) -> None:
        self.net = net
        self.context_length = context_length
        self._passes: CachedPasses | None = None
        self._cache_owner: object = None  # identifies the iterator whose tokens the cache holds
        nodes = [node for node in net.graph.all_nodes.values() if not isinstance(node.layer, Criterion)]
        has_plugins = not all(is_built_in(type(node.layer)) for node in nodes)
        self._is_positional = any(isinstance(node.layer, Attention | PositionEmbedding) for node in nodes)
        self.uses_cache = all(map(is_causal, nodes)) and (not has_plugins or self._is_cache_exact(vocabulary_size))
        self.has_unlimited_context = self.uses_cache and not self._is_positional

    def _is_cache_exact(self, vocabulary_size: int) -> bool:
        """Return whether cached decoding reproduces a full pass over a window of random tokens.

        A plug-in's `reach` does not promise that: only `tape.recur` and sublayers keep state between positions.
        """
        length = self.net.graph.output_shape[2]
        tokens = np.random.default_rng(0).integers(vocabulary_size, size=length).tolist()
        expected = self._predict_window(tokens).T
        tolerance = CACHE_TOLERANCE * expected.std(axis=1).mean()
        passes = self._get_passes(length)
        try:
            logits = [passes.compute_logits([token], position) for position, token in enumerate(tokens)]
            logits.append(passes.compute_logits(tokens, 0))
        except InputError:  # the plug-in cannot run on a part of the window
            return False
        return bool(np.abs(np.array(logits) - [*expected, expected[-1]]).max() <= tolerance)

    def _predict_window(self, tokens: list[int]) -> Array:
        """Return the logits, of shape (vocabulary, position), from a full pass over `tokens` and padding."""
        name, length = self.net.graph.output_name, self.net.graph.output_shape[2]
        arrays = {"data": np.pad([tokens], ((0, 0), (0, length - len(tokens))))}
        if POSITIONS_NAME in self.net.graph.input_shapes:
            arrays[POSITIONS_NAME] = np.arange(length)[None]
        return np.asarray(self.net.inference.predict(Dataset(arrays), [name])[name][0])

    def _get_passes(self, token_count: int) -> CachedPasses:
        """Return passes whose cache holds `token_count` tokens, or else the whole context."""
        required = max(token_count * self._is_positional, MIN_CACHE_CAPACITY)
        capacity = min(next_power_of_two(required), self.context_length)
        if self._passes is None or self._passes.capacity < capacity:
            self._passes = CachedPasses(self.net, capacity, self._is_positional)
        return self._passes

    def iterate_logits(self, tokens: list[int], count: int) -> Iterator[Array]:
        """Yield `count` times the logits of the token after `tokens`, to which the caller appends in between."""
        return self._iterate_cached_logits(tokens, count) if self.uses_cache else self._iterate_windows(tokens, count)

    def _iterate_windows(self, tokens: list[int], count: int) -> Iterator[Array]:
        for _ in range(count):
            context = tokens[-self.net.graph.output_shape[2] :]
            yield self._predict_window(context)[:, len(context) - 1]

    def _iterate_cached_logits(self, tokens: list[int], count: int) -> Iterator[Array]:
        """When the context is full, the cache is rebuilt from its second half."""
        owner, final_length = object(), len(tokens) + count - 1
        context_start = 0 if self.has_unlimited_context else max(len(tokens) - self.context_length, 0)
        cached_end = context_start
        for _ in range(count):
            if len(tokens) - context_start > self.context_length and not self.has_unlimited_context:
                context_start = cached_end = len(tokens) - (self.context_length + 1) // 2
            with self.net.inference.lock:
                if self._cache_owner is not owner:
                    self._cache_owner, cached_end = owner, context_start
                logits = self._get_passes(final_length).compute_logits(tokens[cached_end:], cached_end - context_start)
            cached_end = len(tokens)
            yield logits
