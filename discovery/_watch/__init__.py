"""Keeping a local copy of a part of the registry, and knowing how old it is.

Events go one way: `Source` -> `Store.apply` -> snapshot, status and listeners. `Watcher` is what
the application holds. recovery.py shows how a watch recovers, and state.py what each event does.
"""

from .composite import Composite, CompositeManager
from .freshness import FreshnessChecker
from .loop import Source
from .manager import WatchManager
from .merged import MergedStore, Part
from .recovery import RegistrySource
from .state import Aged, Changed, Connected, Failed, Proved, Recovered
from .store import Observer, Store
from .watch import JOIN_TIMEOUT, Manager, Watch, Watching
from .watcher import Watcher, move_watcher, store_of

__all__ = [
    "JOIN_TIMEOUT",
    "Aged",
    "Changed",
    "Composite",
    "CompositeManager",
    "Connected",
    "Failed",
    "FreshnessChecker",
    "Manager",
    "MergedStore",
    "Observer",
    "Part",
    "Proved",
    "Recovered",
    "RegistrySource",
    "Source",
    "Store",
    "Watch",
    "WatchManager",
    "Watcher",
    "Watching",
    "move_watcher",
    "store_of",
]
