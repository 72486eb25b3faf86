"""The relay, a process that watches for all of a host's workers, and queries of its status.

The `Server` has a `Hub` for each set of workers' settings (`Terms`), and a hub has a `Feed` for
each watch that it runs against the registry. Start with server.py.
"""

from .server import Server
from .status import RelayStatus, SharedWatch, status, statuses

__all__ = ["RelayStatus", "Server", "SharedWatch", "status", "statuses"]
