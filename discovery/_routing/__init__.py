"""Choosing an instance. It reads a watcher's snapshots, and knows nothing of registries."""

from .attempt import Attempt
from .balancer import Balancer, ServiceWatcher
from .explanation import Explanation, Standing
from .service import TrafficCounts

__all__ = ["Attempt", "Balancer", "Explanation", "ServiceWatcher", "Standing", "TrafficCounts"]
