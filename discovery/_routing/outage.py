"""Bridging the moment after an outage in which a registry has let every record expire."""

import math
from typing import Any

from .._model import DiscoveryError, Instance, Settings, Snapshot, Unavailable
from .._threads import now
from .._watch import Observer, Watch

EXPIRY_LAG = 1.0  # a registry that was frozen may answer before it lets records expire


class OutageMemory(Observer):
    """Remembers a service's instances from before an outage, until `ttl` after it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._memory: tuple[Snapshot[Instance] | None, float] = None, -math.inf

    def moved(self, settings: Settings) -> None:
        self._settings, self._memory = settings, (None, -math.inf)

    def restored(self, snapshot: Snapshot[Any]) -> None:
        self._memory = snapshot, now()

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        if isinstance(error, Unavailable):
            self._memory = snapshot or self._recall(), now()

    def bridge(self, watch: Watch[Instance]) -> Snapshot[Instance] | None:
        """What to route by while the service is empty, or None to go by its snapshot.

        A watch that has just started cannot know of an outage before it. So this then waits for
        up to one heartbeat, in which the owners of expired records would put them back.
        """
        if before := self._recall():
            return before
        store, settings = watch.store, self._settings
        synced_at = store.first_sync_at if store.position else watch.started_at or 0.0
        wait = min(settings.ready_timeout, settings.period + EXPIRY_LAG)
        store.wait_for(lambda: store.snapshot, synced_at + wait)
        return None

    def _recall(self) -> Snapshot[Instance] | None:
        snapshot, failed_at = self._memory
        return snapshot if now() - failed_at < self._settings.ttl else None
