"""Reaching a registry: loading its backend, failover between its endpoints, and the session."""

from .failover import Failover, Link
from .heartbeat import Heartbeat
from .loader import load_backend
from .session import Session

__all__ = ["Failover", "Heartbeat", "Link", "Session", "load_backend"]
