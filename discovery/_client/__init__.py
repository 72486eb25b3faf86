"""Puts the subsystems together as a `Client`."""

from .client import Client, open_clients
from .harness import Harness

__all__ = ["Client", "Harness", "open_clients"]
