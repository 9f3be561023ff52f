"""Decodes text files."""

import re
from pathlib import Path
from typing import NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn
from leafsolve.data.tables.options import format_set_argument
from leafsolve.data.tables.streams import read_content

DOS_END_OF_FILE = "\x1a"
QUOTED_CELL_PATTERN = re.compile(r'((?<![^,;|\t\r\n])"(?:[^"]|"")*+"(?![^,;|\t\r\n]))')


class DecodedText(NamedTuple):
    text: str  # with \n line endings
    encoding: str | None  # None for the Unicode encodings


def read_text(path: Path, encoding: str | None) -> DecodedText:
    """Return `decode_text` of a file or standard input, which may be compressed."""
    return decode_text(path, read_content(path), encoding)


def decode_text(path: Path, content: bytes, encoding: str | None, keeps_quoted_text: bool = False) -> DecodedText:
    """Decode `content` as UTF-8 or by its byte-order mark, and otherwise as `encoding` (default: Windows-1252).

    Line endings are converted, except with `keeps_quoted_text` those inside a quoted cell.
    """
    from bs4 import UnicodeDammit

    fallback = encoding or "cp1252"
    # UTF-16 without a byte-order mark can be valid UTF-8, so a requested Unicode encoding is tried first.
    definite_encodings = [fallback] if fallback.lower().startswith("utf") else []
    decoded = UnicodeDammit(content, definite_encodings, user_encodings=["utf-8", fallback])
    text = decoded.unicode_markup or ""
    detected_encoding = decoded.original_encoding or "utf"
    is_unicode = detected_encoding.startswith("utf")

    head = text[:1000]
    if len(re.findall("[\0-\x08]", head)) > len(head) / 50:
        raise InputError(f"{path}: is not text: expected a table, an .npz or .npy file, an image or a directory")
    if not (encoding or is_unicode):
        argument = format_set_argument("encoding", value="cp1250")
        warn(f"{path}: is not UTF-8, and is read as {detected_encoding}; to select another encoding, pass {argument}")
    if "\r" in text:
        parts = QUOTED_CELL_PATTERN.split(text) if keeps_quoted_text else [text]
        parts[::2] = [part.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") for part in parts[::2]]
        text = "".join(parts)
    if text[-9:].rstrip().endswith(DOS_END_OF_FILE):
        text = text.rstrip(DOS_END_OF_FILE + "\n")
    return DecodedText(text, None if is_unicode else detected_encoding)
