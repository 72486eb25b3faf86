"""`memory://[name]`: a registry inside the process, for tests and demos."""

from .backend import MemoryBackend

__all__ = ["MemoryBackend"]
