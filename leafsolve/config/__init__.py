"""From YAML with line numbers to validated options."""

from leafsolve.config.document import Document
from leafsolve.config.options import Options
from leafsolve.config.registry import Registered

__all__ = ["Document", "Options", "Registered"]
