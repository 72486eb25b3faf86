"""Locks and elections, whose holders know when they have lost.

A `Claim` is one session's attempt at a lock. What it may conclude from the registry's answers is in
tenure.py, which is the place to start. `Lock` and `Election` are what the application holds.
"""

from .election import Election, Leadership
from .keeper import LockKeeper
from .lock import Lock, fence_of

__all__ = ["Election", "Leadership", "Lock", "LockKeeper", "fence_of"]
