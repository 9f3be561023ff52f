"""Simulates a driver that miscompiles, by editing the source that it receives."""

from leafsolve.opencl.runner import PlanRunner


def patch_source(monkeypatch, edit):
    """Apply `edit` to the source of every program, and return the list in which the edited sources collect."""
    sources, build_program = [], PlanRunner.build_program

    def build_edited(runner, source):
        sources.append(edit(source))
        return build_program(runner, sources[-1])

    monkeypatch.setattr(PlanRunner, "build_program", build_edited)
    return sources


def read_warnings(capsys):
    return " ".join(capsys.readouterr().err.split())
