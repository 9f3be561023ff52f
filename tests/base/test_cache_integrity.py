"""Damaged and unwritable caches cost time, but never change a result."""

import os
import subprocess
from pathlib import Path

import pytest

from leafsolve.base.cache import CacheEntry
from tests.helpers import COMMAND, MLP, make_config, run_cli, write_config_file


def test_damaged_cache_entry_is_a_miss():
    entry = CacheEntry("plans", "key")
    entry.write(b"a + b")
    assert entry.read() == b"a + b"
    entry.path.write_bytes(entry.path.read_bytes().replace(b"+", b"-"))
    assert entry.read() is None


@pytest.mark.thorough
def test_damaged_pocl_cache_is_rebuilt_and_an_unwritable_one_is_replaced(monkeypatch):
    net = [MLP[0] | {"num_output": 10}, MLP[3]]
    config_path = write_config_file(make_config(data={"train": None, "dataset": "digits"}, net=net))
    monkeypatch.setenv("POCL_CACHE_DIR", os.path.abspath("pocl"))
    run_cli("train", config_path)
    for path in (*Path("pocl").rglob("*.so"), *Path("pocl").rglob("*.bc")):
        path.write_bytes(path.read_bytes()[:1000])
    run_cli("train", config_path)

    for name in ("LEAFSOLVE_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.path.abspath(f"{config_path}/home"))  # under a file, so it cannot be created
    processes = [subprocess.Popen([*COMMAND, "train", config_path], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len({path.read_bytes() for path in Path("runs").glob("*/model.safetensors")}) == 1
    assert len(list(Path("runs").iterdir())) == 4
