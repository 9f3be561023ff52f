"""Collects the keys, files and tensors of a model that are not supported, and the user's exceptions."""

import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase

from leafsolve.base.errors import InputError

TENSOR_PREFIX = "tensor:"


class Rejections:
    """The unsupported items of one model. An item is named `FILE`, `FILE:KEY` or `tensor:NAME`.

    Args:
        source: The model's name, for messages.
        ignore_patterns: Globs for the items that the user declares harmless, which are treated as absent.
    """

    def __init__(self, source: str, ignore_patterns: Iterable[str] = ()) -> None:
        self._source = source
        self._ignore_patterns = list(ignore_patterns)
        self._matched_patterns: set[str] = set()
        self._descriptions: dict[str, str] = {}
        self._features: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._descriptions or self._features)

    def is_ignored(self, item: str) -> bool:
        patterns = {pattern for pattern in self._ignore_patterns if item == pattern or fnmatchcase(item, pattern)}
        self._matched_patterns |= patterns
        return bool(patterns)

    def add(self, item: str, description: str) -> None:
        self._descriptions.setdefault(item, description)

    def add_tensor(self, name: str) -> None:
        """Add an unused tensor, unless it is ignored. Those that differ only in their indices are one item."""
        if not self.is_ignored(TENSOR_PREFIX + name):
            self.add(TENSOR_PREFIX + re.sub(r"[0-9]+", "*", name), "(not a part of the architecture)")

    def add_feature(self, feature: str) -> None:
        """Add a problem that the user cannot ignore."""
        self._features.append(feature)

    def raise_if_any(self) -> None:
        if not self:
            return
        lines = [*self._features, *(f"{item} {description}" for item, description in self._descriptions.items())]
        message = "\n  ".join([f"{self._source}: nothing was imported, because these are not supported:", *lines])
        if self._descriptions and not self._features:
            item = next(iter(self._descriptions))
            message += (
                f"\nIf an item has no effect on the result, pass --ignore {shlex.quote(item)} (and so on) to `import "
                f"hub` or `init`, or list it under `ignore` in the Pretrained layer or in import_hub"
            )
        raise InputError(message)

    def require_matched_patterns(self) -> None:
        """Reject an ignore pattern that has matched no item."""
        for pattern in self._ignore_patterns:
            if pattern not in self._matched_patterns:
                raise InputError(
                    f"{self._source}: has nothing to ignore that matches '{pattern}': expected FILE, FILE:KEY or "
                    f"{TENSOR_PREFIX}NAME"
                )
