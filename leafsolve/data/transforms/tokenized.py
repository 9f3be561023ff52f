"""The input transform of an imported graph that takes the arrays of a transformers tokenizer."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from leafsolve.base.arrays import Dataset, get_lengths_name
from leafsolve.data.sequences.text import TOKENS_INPUT
from leafsolve.data.sequences.windows import TokenWindows
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.tables import TableInput

if TYPE_CHECKING:
    from leafsolve.data.sources import Source


class TokenizerInput(TableInput):
    """Tokenizes texts, and passes arrays that are tokens already on unchanged."""

    any_length: bool = False  # whether an imported model pads texts only to the longest one

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        if source.has_array(TOKENS_INPUT):
            return ArrayInput().load_dataset(source, targets, labelled)
        dataset = super().load_dataset(source, targets, labelled)
        if not (self.any_length and self.is_imported(targets)):
            return dataset
        length = int(np.max(dataset.arrays[get_lengths_name("data")][:]))
        windows = {name: replace(x, size=length) for name, x in dataset.arrays.items() if isinstance(x, TokenWindows)}
        return replace(dataset, arrays={**dataset.arrays, **windows})
