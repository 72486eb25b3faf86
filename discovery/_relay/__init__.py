"""The process that watches for a host's workers, and asking it how it is doing.

A `Server` has a `Hub` for each set of terms, and that has a `Feed` for each ordinary, direct watch.
Start with server.py.
"""

from .server import Server
from .status import RelayStatus, SharedWatch, status, statuses

__all__ = ["RelayStatus", "Server", "SharedWatch", "status", "statuses"]
