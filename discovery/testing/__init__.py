"""For the tests of applications: a registry in memory, and the faults of a real one."""

from ._registry import MemoryRegistry

__all__ = ["MemoryRegistry"]
