"""An example backend: `sqlite:///path/to/registry.db`, shared by the processes of one machine.

It uses only public names. Beside watching, it has keys, sessions and registration.
"""

from .backend import SqliteBackend
from .database import create

__all__ = ["SqliteBackend", "create"]
