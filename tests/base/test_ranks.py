"""The process group, on a mock communicator."""

import sys
from unittest.mock import Mock

import pytest

from leafsolve.base import ranks
from leafsolve.base.errors import InputError


def test_process_exits_after_an_error_even_if_mpi_abort_returns(monkeypatch):
    monkeypatch.setattr(ranks.os, "_exit", sys.exit)
    communicator = Mock(rank=0, size=2)
    with pytest.raises(SystemExit) as exit_info, ranks.ProcessGroup(communicator).abort_on_error():
        raise InputError("invalid config")
    communicator.Abort.assert_called_once_with(2)
    assert exit_info.value.code == 2
