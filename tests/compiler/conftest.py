import pytest

from leafsolve.opencl.backend import OpenCLBackend


@pytest.fixture
def built_sources(monkeypatch):
    """The source of each program that a backend has built so far."""
    sources, build_program = [], OpenCLBackend.build_program

    def record_source(backend, source):
        sources.append(source)
        return build_program(backend, source)

    monkeypatch.setattr(OpenCLBackend, "build_program", record_source)
    return sources
