"""Keeping a local copy of a service, a prefix or the members, and knowing how old it is.

A batch goes one way: backend -> `WatchLoop` -> `Store` -> snapshot and listeners. Beside that, the
`FreshnessChecker` proves that the copy is current. `Watcher` is what the application holds.
Start with loop.py.
"""

from .manager import WatchManager
from .relay import Relay
from .store import Observer, Store
from .watch import JOIN_TIMEOUT, Watch
from .watcher import Watcher, move_watcher

__all__ = [
    "JOIN_TIMEOUT",
    "Observer",
    "Relay",
    "Store",
    "Watch",
    "WatchManager",
    "Watcher",
    "move_watcher",
]
