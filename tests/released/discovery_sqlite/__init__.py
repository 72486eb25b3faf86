"""An example backend: `sqlite:///path/to/registry.db`, shared by the processes of one machine.

It uses only public names, and has only the methods that a backend must have.
"""

from .backend import SqliteBackend
from .database import create

__all__ = ["SqliteBackend", "create"]
