"""The repair of PoCL's cache, on files that have the structure of its own."""

import os
import shutil
import struct
from pathlib import Path

import pytest

from leafsolve.base.cache import get_cache_directory
from leafsolve.opencl import pocl

BITCODE_BLOCKS = [struct.pack("<II", 0x1435, word_count) + b"x" * 4 * word_count for word_count in (5, 100, 20)]
FILE_CONTENTS = {
    "program.bc": pocl.BITCODE + b"".join(BITCODE_BLOCKS),
    "kernel0/1-1-1/kernel0.so": pocl.ELF.ljust(40, b"\0") + struct.pack("<Q10xHH", 400, 64, 3).ljust(552, b"x"),
}


def write_program(directory):
    for name, content in FILE_CONTENTS.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    (directory / "last_accessed").touch()


@pytest.mark.parametrize("size", [0, 4, 10, 100, 500])
@pytest.mark.parametrize("record_state", ["intact", "empty", "deleted"])
def test_truncated_files_are_deleted_whatever_the_state_of_their_record(tmp_path, monkeypatch, record_state, size):
    monkeypatch.setattr(pocl, "prepare_environment", lambda: tmp_path)
    damaged_directory, intact_directory = tmp_path / "AA" / "first", tmp_path / "BB" / "second"
    with pocl.repair_cache("source"):
        write_program(damaged_directory)
        write_program(intact_directory)
    pocl._repair_all_programs.cache_clear()  # as in a new process
    for name in FILE_CONTENTS:
        os.truncate(damaged_directory / name, size)
    for record_path in list(tmp_path.glob("leafsolve-*/*")):
        if record_state == "empty":
            record_path.write_bytes(b"")
        elif record_state == "deleted":
            record_path.unlink()
    shutil.rmtree(get_cache_directory())

    with pocl.repair_cache("source"):
        assert not any((damaged_directory / name).exists() for name in FILE_CONTENTS)
        assert {name: (intact_directory / name).read_bytes() for name in FILE_CONTENTS} == FILE_CONTENTS


def test_cache_with_an_unwritable_subdirectory_is_replaced(tmp_path, monkeypatch):
    write_program(tmp_path / "AA" / "first")
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pocl, "limit_threads", lambda thread_count: None)
    assert pocl.prepare_environment.__wrapped__() == tmp_path

    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "AA")  # root ignores permissions
    assert pocl.prepare_environment.__wrapped__() == get_cache_directory() / "pocl"
    assert os.environ["POCL_CACHE_DIR"] == str(get_cache_directory() / "pocl")
