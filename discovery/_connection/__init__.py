"""Reaching a registry: loading its backend, choosing among its endpoints, and the session."""

from .failback import Failback
from .failover import Failover, Link
from .heartbeat import Heartbeat
from .identity import IdentityGuard
from .loader import load_backend, registry_url
from .session import Session

__all__ = [
    "Failback",
    "Failover",
    "Heartbeat",
    "IdentityGuard",
    "Link",
    "Session",
    "load_backend",
    "registry_url",
]
