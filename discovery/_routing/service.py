"""A watched service, as its balancers see it."""

import math
from collections.abc import Callable

from .._config import Settings
from .._model import Change, Instance, Service, Snapshot, Status
from .._threads import now
from .._watch import Watcher, Watching
from .departures import Departures
from .outage import Outage, OutageMemory
from .rules import Rules
from .supply import Latest, Supply

_EMPTY: Snapshot[Instance] = Snapshot({}, 0)


class WatchedService(OutageMemory, Supply):
    def __init__(
        self,
        watcher: Watcher[Instance],
        target: Service,
        settings: Settings,
        watch: Callable[[], Watching],
        started: Callable[[], Watching],
        is_registering: Callable[[], bool],
    ) -> None:
        """`started` returns the same as `watch`, after starting it if necessary.

        `is_registering` says whether this client itself registers an instance of the service.
        """
        OutageMemory.__init__(self, settings, watch)
        Supply.__init__(self, target)
        self._watcher = watcher
        self._started = started
        self._is_registering = is_registering
        self._departures = Departures()

    @property
    def status(self) -> Status:
        return self._watcher.status

    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        is_empty = not self._watcher.snapshot(max_age)
        if is_empty and not self.recall() and (self.began_in_outage or self._is_registering()):
            self.await_instance(wait_until)
            self._watcher.snapshot()  # this raises if it has been closed meanwhile
        return self._watch().tiers[0].snapshot or _EMPTY

    def reserve(self) -> Snapshot[Instance]:
        return self._watch().tiers[-1].snapshot or _EMPTY

    def latest(self) -> Latest | None:
        watch = self._started()
        self.has_fallback = len(watch.tiers) > 1
        return None if watch.started_at is None else watch.tiers[0]

    def await_first_sync(self, deadline: float) -> None:
        watch = self._started()
        patience = (watch.started_at or 0.0) + self._settings.ready_timeout
        if watch.store.snapshot is None and deadline < patience:
            self._watcher.wait_ready(max(0.0, deadline - now()))

    def stand_ins(self, rules: Rules) -> Outage | None:
        if (outage := self.recall()) or not rules.keep_last:
            return outage
        # Providers that lose the registry at one moment expire within one `ttl`.
        last = self._departures.last(rules.allows, self._settings.ttl, rules.keep_last)
        return last if last and now() < last.forget_at else None

    def remember_for(self, seconds: float) -> None:
        self._departures.keep_for = max(seconds, self._departures.keep_for)

    def committed(self, change: Change[Instance] | None, complete: bool) -> None:
        super().committed(change, complete)
        if change:
            self._departures.note(change, now())

    def refreshed(self) -> None:
        super().refreshed()
        self._departures.forget(before=now() - self._settings.ttl)

    def moved(self, settings: Settings) -> None:
        super().moved(settings)
        self._departures.forget(before=math.inf)
        self.counters.renew()
        self.budget.renew()
        for traffic in self.all_traffics():
            traffic.renew()
