"""Choosing an instance. It reads a watcher's snapshots, and knows nothing of registries."""

from .attempt import Attempt
from .balancer import Balancer, ServiceWatcher

__all__ = ["Attempt", "Balancer", "ServiceWatcher"]
