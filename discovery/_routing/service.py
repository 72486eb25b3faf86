"""A watched service, as its balancers see it."""

from collections.abc import Callable

from .._config import Settings
from .._model import Instance, Service, Snapshot, Status
from .._threads import now
from .._watch import Watch, Watcher
from .outage import OutageMemory
from .supply import Latest, Supply


class WatchedService(OutageMemory, Supply):
    def __init__(
        self,
        watcher: Watcher[Instance],
        target: Service,
        settings: Settings,
        watch: Callable[[], Watch[Instance]],
        started: Callable[[], Watch[Instance]],
    ) -> None:
        """`started` returns the same as `watch`, after starting it if necessary."""
        OutageMemory.__init__(self, settings, watch)
        Supply.__init__(self, target)
        self._watcher = watcher
        self._started = started

    @property
    def status(self) -> Status:
        return self._watcher.status

    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        snapshot = self._watcher.snapshot(max_age)
        if snapshot or self.recall():
            return snapshot
        self.await_instance(wait_until)
        return self._watcher.snapshot()

    def latest(self) -> Latest | None:
        watch = self._started()
        return None if watch.started_at is None else watch.store

    def await_first_sync(self, deadline: float) -> None:
        watch = self._started()
        patience = (watch.started_at or 0.0) + self._settings.ready_timeout
        if watch.store.snapshot is None and deadline < patience:
            self._watcher.wait_ready(max(0.0, deadline - now()))

    def moved(self, settings: Settings) -> None:
        super().moved(settings)
        for each in [self.counters, *self.learnt]:
            each.renew()
