"""The watcher of a service, which comes with a default balancer."""

from collections.abc import Callable

from .._model import Instance, Service
from .._watch import Watcher, WatchManager
from .balancer import Balancer
from .service import WatchedService
from .supply import TrafficCounts


class ServiceWatcher(Watcher[Instance]):
    """`balancer` is what `select` and the HTTP adapters use. Make a `Balancer` for other rules."""

    def __init__(
        self, target: Service, manager: Callable[[], WatchManager], on_close: Callable[[], object]
    ) -> None:
        self._supply = WatchedService(
            self, target, manager().settings, lambda: self._watch.get(), self._started
        )
        super().__init__(target, manager, on_close, [self._supply])
        self.balancer = Balancer(self)

    @property
    def traffic(self) -> TrafficCounts:
        """The attempts of all its balancers in this process. Asking starts nothing."""
        return self._supply.counters.get().read()

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """An instance by weighted round robin, or by consistent hashing of `key`.

        Draining instances are skipped. It bridges an outage as `Balancer.select` does, and
        otherwise raises `NoInstances` if there is none.
        """
        return self.balancer.select(key, max_age=max_age)
