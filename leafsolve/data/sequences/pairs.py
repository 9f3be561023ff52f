"""Finds the two columns of a table that hold a text pair."""

from collections.abc import Iterable

from leafsolve.data.tables.options import normalize_column_name

PAIR_COLUMN = "text_pair"  # of the second text, as in transformers
CONVENTIONAL_PAIR_NAMES = (
    ("text", PAIR_COLUMN),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
    ("question", "passage"),
)


def find_pair_names(column_names: Iterable[str]) -> list[str]:
    """Return the two of `column_names` that conventionally name a first and a second text, or an empty list."""
    names_by_key = {normalize_column_name(name): name for name in column_names}
    for pair in CONVENTIONAL_PAIR_NAMES:
        keys = list(map(normalize_column_name, pair))
        if all(key in names_by_key for key in keys):
            return [names_by_key[key] for key in keys]
    return []
