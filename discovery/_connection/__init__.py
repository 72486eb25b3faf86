"""Reaching a registry: loading its backend, choosing among its endpoints, and the session."""

from .failback import Failback
from .failover import Failover, Link
from .heartbeat import Heartbeat
from .identity import IdentityGuard
from .loader import load_backend
from .registries import Registry, Urls, load_registries, registry_urls
from .session import Session

__all__ = [
    "Failback",
    "Failover",
    "Heartbeat",
    "IdentityGuard",
    "Link",
    "Registry",
    "Session",
    "Urls",
    "load_backend",
    "load_registries",
    "registry_urls",
]
