"""Choosing an instance for each request, from a watcher's snapshots. No registry is involved."""

from .attempt import Attempt
from .balancer import Balancer
from .explanation import Explanation, Standing
from .supply import TrafficCounts
from .watcher import ServiceWatcher

__all__ = ["Attempt", "Balancer", "Explanation", "ServiceWatcher", "Standing", "TrafficCounts"]
