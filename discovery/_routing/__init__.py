"""Choosing an instance. It reads a watcher's snapshots, and knows nothing of registries."""

from .attempt import Attempt
from .balancer import Balancer
from .explanation import Explanation, Standing
from .supply import TrafficCounts
from .watcher import ServiceWatcher

__all__ = ["Attempt", "Balancer", "Explanation", "ServiceWatcher", "Standing", "TrafficCounts"]
