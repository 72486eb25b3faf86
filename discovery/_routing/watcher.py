"""The watcher of a service, which comes with a default balancer."""

import collections
from collections.abc import Callable

from .._model import Instance, Service
from .._watch import Manager, Watcher
from .balancer import Balancer
from .service import WatchedService
from .supply import TrafficCounts

AVOIDED = ("ejected", "failing", "slow", "hung")


class ServiceWatcher(Watcher[Instance]):
    """A watcher of one service's instances, which can also select an instance for a request.

    `select` and the HTTP adapters use its default `balancer`. Make a `Balancer` for other rules.
    """

    def __init__(
        self,
        target: Service,
        manager: Callable[[], Manager],
        on_close: Callable[[], object],
        is_registering: Callable[[], bool],
    ) -> None:
        settings = manager().settings
        self._supply = WatchedService(
            self, target, settings, lambda: self._watch.get(), self._started, is_registering
        )
        super().__init__(target, manager, on_close, [self._supply])
        self.balancer = Balancer(self)

    @property
    def traffic(self) -> TrafficCounts:
        """The request counts of this watcher's balancers in this process. This starts no watch."""
        reasons: dict[str, str] = {}
        for traffic in self._supply.all_traffics():
            reasons |= traffic.get().avoided()
        avoided = dict.fromkeys(AVOIDED, 0) | collections.Counter(reasons.values())
        return TrafficCounts(**self._supply.counters.get().read(), avoided=avoided)

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """Return an instance by weighted round robin, or by consistent hashing of `key`.

        Draining instances are skipped. Raises `NoInstances` if none is left, except just after an
        outage of the registry: see `Balancer.select`, which also explains `max_age`.
        """
        return self.balancer.select(key, max_age=max_age)
