"""Puts the subsystems together as a `Client`."""

from .app import AppClient
from .client import Client, ask, check_instance, connect_to, open_clients, register_server
from .harness import Harness
from .parts import parts_of, parts_with, registering_parts
from .sharing import open_relay

__all__ = [
    "AppClient",
    "Client",
    "Harness",
    "ask",
    "check_instance",
    "connect_to",
    "open_clients",
    "open_relay",
    "parts_of",
    "parts_with",
    "register_server",
    "registering_parts",
]
