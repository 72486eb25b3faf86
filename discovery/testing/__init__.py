"""For tests: a registry in memory with a real one's faults, and `contract` for new backends."""

from ._registry import MemoryRegistry

__all__ = ["MemoryRegistry"]
