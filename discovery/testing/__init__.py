"""Test tools: a registry in memory that can simulate faults, and `contract` for new backends."""

from ._registry import MemoryRegistry

__all__ = ["MemoryRegistry"]
