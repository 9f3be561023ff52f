"""Loads the plug-in files that a user names."""

import sys
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from leafsolve.base.errors import InputError, OptionError, wrap_plugin_errors

_loading_path: ContextVar[Path | None] = ContextVar("loading_path", default=None)


def load_plugin(path: Path) -> None:
    """Execute the file at `path` as a module, which registers the classes that it defines."""
    if not path.is_file():
        raise OptionError(f"there is no plug-in file {path}")
    module = ModuleType(f"leafsolve_plugin_{abs(hash(path.resolve())):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    token = _loading_path.set(path)
    try:
        with wrap_plugin_errors("plug-in"):
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        _loading_path.reset(token)


def require_outside_plugin(action: str) -> None:
    """Raise `InputError` while a plug-in is loading: a script named as one would repeat `action` over its results."""
    if path := _loading_path.get():
        raise InputError(f'{path}: {action} when loaded as a plug-in: put that under `if __name__ == "__main__":`')
