"""Scoped memoization, so that the runs of a sweep share work such as reading a file."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_caches: ContextVar[defaultdict[str, dict[str, Any]] | None] = ContextVar("caches", default=None)


@contextmanager
def memoization_scope() -> Iterator[None]:
    """Enable `memoize` within the block, and discard its results afterwards."""
    token = _caches.set(defaultdict(dict))
    try:
        yield
    finally:
        _caches.reset(token)


def memoize(namespace: str, key: object, compute: Callable[[], Result], max_entries: int | None = None) -> Result:
    """Return `compute()`, cached by `key` within a `memoization_scope`.

    Args:
        namespace: The name of the cache.
        key: Plain data and options are compared by value. Other objects are compared by identity, and must
            outlive the scope.
        compute: Computes the result on a cache miss.
        max_entries: The capacity of the cache, beyond which its oldest entry is evicted.
    """
    caches = _caches.get()
    if caches is None:
        return compute()
    cache = caches[namespace]
    encoded_key = json.dumps(key, default=_encode_object, skipkeys=True)
    if encoded_key not in cache:
        if len(cache) == max_entries:
            del cache[next(iter(cache))]
        cache[encoded_key] = compute()
    result: Result = cache[encoded_key]
    return result


def _encode_object(value: Any) -> Any:
    return value.to_config() if hasattr(type(value), "to_config") else id(value)
