"""The names of the columns in which the common chat formats hold conversations."""

from collections.abc import Collection

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
# Pairs of a prompt and its reply. Alpaca's `instruction` is followed by an optional `input`.
PAIR_COLUMNS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
)
VARIABLE_COLUMNS = ("tools", "documents")
SYSTEM_COLUMNS = ("system", "system_prompt")
# Columns with which other formats change what is learned. They are an error wherever they are not applied.
MEANINGFUL_COLUMNS = {
    *(name for pair in PAIR_COLUMNS for name in pair),
    *(*MESSAGE_COLUMNS, "input", "context", "history", "functions", "chosen", "rejected", "weight", "image", "images"),
}


def has_chat_columns(names: Collection[str]) -> bool:
    """Return whether a table with the lower-case column `names` holds conversations."""
    return any(name in names for name in MESSAGE_COLUMNS) or any(set(pair) <= set(names) for pair in PAIR_COLUMNS)
