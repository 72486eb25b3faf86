"""Puts the subsystems together as a `Client`."""

from .client import Client, open_clients
from .harness import Harness
from .sharing import open_relay

__all__ = ["Client", "Harness", "open_clients", "open_relay"]
