"""A watched service, as its balancers see it."""

import math
from collections.abc import Callable

from .._config import Settings
from .._model import Change, Instance, Service, Snapshot, Status
from .._threads import now
from .._watch import Observer, Watcher, Watching
from .departures import Departures
from .outage import Outage, OutageMemory, together
from .rules import Rules
from .supply import Latest, Supply

EXPIRY_LAG = 1.0  # a registry that was frozen may answer before it lets records expire
_EMPTY: Snapshot[Instance] = Snapshot({}, 0)


class WatchedService(Observer, Supply):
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
        super().__init__(target)
        self._settings = settings
        self._watch = watch
        self._memories: dict[int, OutageMemory] = {}  # one for each registry
        self._watcher = watcher
        self._started = started
        self._is_registering = is_registering
        self._departures = Departures()

    @property
    def status(self) -> Status:
        return self._watcher.status

    def snapshot(self, max_age: float | None, wait_until: float) -> Snapshot[Instance]:
        is_empty = not self._watcher.snapshot(None if self.has_fallback else max_age)
        if is_empty and not self._recall() and (self._began_in_outage() or self._is_registering()):
            self._await_instance(wait_until)
            self._watcher.snapshot()  # this raises if it has been closed meanwhile
        return self._watch().tiers[0].snapshot or _EMPTY

    def reserve(self) -> Snapshot[Instance]:
        return self._watch().tiers[-1].snapshot or _EMPTY

    def require_age(self, max_age: float, *, of_fallback: bool) -> None:
        self._watch().tiers[of_fallback].require_age(max_age)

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
        if (outage := self._recall()) or not rules.keep_last:
            return outage
        # Providers that lose the registry at one moment expire within one `ttl`.
        last = self._departures.last(rules.allows, self._settings.ttl, rules.keep_last)
        return last if last and now() < last.forget_at else None

    def remember_for(self, seconds: float) -> None:
        self._departures.keep_for = max(seconds, self._departures.keep_for)

    def for_source(self, index: int, settings: Settings) -> Observer:
        """Return the outage memory of one registry. A forked child keeps its parent's."""
        memory = OutageMemory(settings, lambda: self._watch().sources[index])
        return self._memories.setdefault(index, memory)

    def committed(self, change: Change[Instance] | None, complete: bool) -> None:
        if change:
            self._departures.note(change, now())

    def refreshed(self) -> None:
        self._departures.forget(before=now() - self._settings.ttl)

    def moved(self, settings: Settings) -> None:
        self._settings, self._memories = settings, {}
        self._departures.forget(before=math.inf)
        self.counters.renew()
        self.budget.renew()
        for traffic in self.all_traffics():
            traffic.renew()

    def _recall(self) -> Outage | None:
        return together(list(filter(None, (each.recall() for each in self._memories.values()))))

    def _began_in_outage(self) -> bool:
        """Whether a registry was down, or frozen, before the watch had any snapshot."""
        watch = self._watch()
        took = watch.tiers[0].first_sync_at - (watch.started_at or 0.0)
        has_failed = any(each.failed_at_first for each in self._memories.values())
        return has_failed or self._settings.period < took < math.inf

    def _await_instance(self, deadline: float) -> None:
        """Wait up to one heartbeat for an instance, while owners put their expired records back.

        This is for a watch that has just started, and so knows no instances from before an outage.
        """
        watch, settings = self._watch(), self._settings
        store = watch.tiers[0]
        synced_at = store.first_sync_at if store.state.position else watch.started_at or 0.0
        wait = min(settings.ready_timeout, settings.period + EXPIRY_LAG)
        store.wait_for(lambda: store.snapshot, min(deadline, synced_at + wait))
