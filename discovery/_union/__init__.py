"""One service in several registries.

Each registry has an ordinary watch, with its own thread and proof. `Merge` works out what their
instances add up to, and `UnionWatch` keeps stores of that for a `Watcher` to read.
"""

from .watch import Registry, UnionWatch

__all__ = ["Registry", "UnionWatch"]
