"""Puts the subsystems together as a `Client`."""

from .app import AppClient
from .client import Client, ask, connect_to, open_clients, register_server
from .harness import Harness
from .sharing import open_relay

__all__ = [
    "AppClient",
    "Client",
    "Harness",
    "ask",
    "connect_to",
    "open_clients",
    "open_relay",
    "register_server",
]
