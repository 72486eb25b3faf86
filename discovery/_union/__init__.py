"""One service in several registries.

Each registry has an ordinary watch, with its own thread and proof. `Merge` combines their
instances, and `UnionWatch` keeps the result in stores for a `Watcher` to read.
"""

from .watch import UnionPart, UnionWatch

__all__ = ["UnionPart", "UnionWatch"]
