"""Token classification, whose predictions are labelled spans of text, such as named entities."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray, get_lengths_name
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import OptionError
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.sequences.overlapping import OverlappingWindows, TextLayout, encode_overlapping_windows
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.tables import TableInput
from leafsolve.tasks.base import Task
from leafsolve.tasks.options import TaskOptions

OUTSIDE_LABEL = "O"
OPENING_PREFIXES = ("B-", "S-", "U-")  # of the IOB, IOBES and BILOU schemes
CLOSING_PREFIXES = ("E-", "L-", "S-", "U-")
LABEL_PREFIXES = ("I-", *OPENING_PREFIXES, *CLOSING_PREFIXES)


class Span(NamedTuple):
    """The characters from `start` up to `end` of a text. `score` is the mean probability of the labels of its words."""

    text: str
    label: str
    start: int
    end: int
    score: float
    tags: str = ""  # the model's label of each word, with its prefix, separated by spaces


class WindowedTextInput(TableInput):
    """Encodes each row's text as overlapping windows, in place of truncating it."""

    def encode_texts(self, table: Table, name: str) -> dict[str, IndexableArray]:
        assert self.text
        windows = encode_overlapping_windows(self.text, self.read_texts(table))
        assert windows.lengths is not None
        return {name: windows, get_lengths_name(name): windows.lengths}


class Spans(Task):
    """The output has the logits of each label at each token, (N, labels, L)."""

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        raise OptionError("task: spans is that of an imported token classifier, and cannot be trained", "task")

    def compute_probabilities(self, output: Array) -> Array:
        exponentials = np.exp(output - output.max(axis=1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))

    def get_decoding_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        options = {name: getattr(preprocessing.inputs, name) for name in TableInput.get_fields()}
        return preprocessing.model_copy(update={"inputs": WindowedTextInput.model_construct(**options)})

    def decode_spans(
        self, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset
    ) -> Iterator[list[Span]]:
        """Yield the spans of each text, from `outputs`, the batches of logits for the windows in `dataset`."""
        windows = dataset.arrays["data"]
        assert isinstance(windows, OverlappingWindows) and preprocessing.classes
        window_probabilities = chain.from_iterable(map(self.compute_probabilities, outputs))
        for layout in windows.layouts:
            parts = [next(window_probabilities)[:, positions] for positions in layout.window_slices]
            yield list(group_spans(layout, np.concatenate(parts, axis=1), preprocessing.classes))

    def write_csv(self, file: TextIO, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset) -> None:
        """Write one line per span. It starts with the index of its text, and ends with that text's identifiers."""
        identifiers = {name: read_cells() for name, read_cells in dataset.identifier_columns.items()}
        print("row", *Span._fields, *map(escape_csv_field, identifiers), sep=",", file=file)
        for row, spans in enumerate(self.decode_spans(outputs, preprocessing, dataset)):
            suffix = [escape_csv_field(cells[row]) for cells in identifiers.values()]
            for text, label, start, end, score, tags in spans:
                cells = row, escape_csv_field(text), escape_csv_field(label), start, end, f"{score:.7g}"
                print(*cells, escape_csv_field(tags), *suffix, sep=",", file=file)


def _is_word_boundary(character: str) -> bool:
    """Return whether `character` is punctuation, or of an East Asian script, in which spaces do not delimit words."""
    return unicodedata.category(character)[0] == "P" or unicodedata.east_asian_width(character) == "W"


def _iterate_words(layout: TextLayout) -> Iterator[tuple[int, int, int]]:
    """Yield the index of the first token of each word, and its range of characters without surrounding whitespace."""
    text, offsets = layout.text, layout.offsets.tolist()

    def continues_word(index: int) -> bool:
        start = offsets[index][0]
        if layout.word_indices[index] != layout.word_indices[index - 1]:
            return False
        shares_character = start < offsets[index - 1][1]  # as the bytes of one character do
        return shares_character or not any(map(_is_word_boundary, text[max(start - 1, 0) : start + 1]))

    first_tokens = [index for index in range(len(offsets)) if not (index and continues_word(index))]
    for first, stop in pairwise([*first_tokens, len(offsets)]):
        word = text[offsets[first][0] : offsets[stop - 1][1]]
        if word.strip():
            start = offsets[first][0] + len(word) - len(word.lstrip())
            yield first, start, start + len(word.strip())


def _remove_prefix(label: str) -> str:
    return label[2:] if label.startswith(LABEL_PREFIXES) else label


def group_spans(layout: TextLayout, probabilities: Array, labels: Sequence[str]) -> Iterator[Span]:
    """Yield the spans of a text, from the (labels, tokens) `probabilities`. A word has the label of its first token."""
    groups: list[list[Span]] = []
    for token_index, start, end in _iterate_words(layout):
        label_index = int(probabilities[:, token_index].argmax())
        word = Span("", labels[label_index], start, end, float(probabilities[label_index, token_index]))
        previous_label = groups[-1][-1].label if groups else None
        if (
            previous_label is None
            or _remove_prefix(previous_label) != _remove_prefix(word.label)
            or previous_label.startswith(CLOSING_PREFIXES)
            or word.label.startswith(OPENING_PREFIXES)
        ):
            groups.append([])
        groups[-1].append(word)
    for words in groups:
        if words[0].label != OUTSIDE_LABEL:
            start, end = words[0].start, words[-1].end
            score = float(np.mean([word.score for word in words]))
            tags = " ".join(word.label for word in words)
            yield Span(layout.text[start:end], _remove_prefix(words[0].label), start, end, score, tags)
