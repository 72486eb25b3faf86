"""Remembering instances for the moment after an outage, when a registry lets all records expire."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._config import Settings
from .._model import Change, DiscoveryError, Instance, Snapshot, Unavailable, edit
from .._threads import now
from .._watch import Observer, Store

LEASE_LEFT = 0.75  # the part of `ttl` left just before a renewal. Shorter outages expire nothing.


class Outage(NamedTuple):
    """Instances that were listed earlier, and may be used while no other is."""

    snapshot: Snapshot[Instance]
    proven_at: float
    """When that snapshot was last known to be current."""
    expires_records: bool = False
    forget_at: float = math.inf
    """When to stop using these instances: `ttl` after the recovery, or when `keep_last` is over."""
    is_kept: bool = False
    """True if `keep_last` keeps these instances: they lost the registry, and this client didn't."""


def _amended(outage: Outage | None, change: Change[Instance]) -> Outage | None:
    """Apply a change to the remembered instances: update changed ones, and drop returned ones."""
    if outage is None or now() >= outage.forget_at:
        return None
    edits = {**dict.fromkeys(change.added), **change.updated}
    known = {key: value for key, value in edits.items() if key in outage.snapshot}
    step = edit(outage.snapshot, known, outage.snapshot.revision)
    return outage._replace(snapshot=step.snapshot) if step else outage


def together(outages: list[Outage]) -> Outage | None:
    """Merge the outages of several registries into one."""
    if len(outages) < 2:
        return next(iter(outages), None)
    pairs = ((n, *item) for n, each in enumerate(outages) for item in each.snapshot.items())
    return Outage(
        Snapshot({f"{n}/{key}": instance for n, key, instance in pairs}, 0),
        min(each.proven_at for each in outages),
        forget_at=min(each.forget_at for each in outages),
    )


class OutageMemory(Observer):
    """Remembers one registry's instances from before an outage, until `ttl` after the recovery."""

    def __init__(self, settings: Settings, store: Callable[[], Store[Instance]]) -> None:
        """`store` returns the store that follows this registry in the current process."""
        self.failed_at_first = False
        """Whether the registry was down before the watch had any snapshot."""
        self._settings = settings
        self._store = store
        self._current: Outage | None = None
        self._last: Outage | None = None

    def restored(self, snapshot: Snapshot[Any]) -> None:
        self._current = Outage(snapshot, self._store().state.proven_at, expires_records=True)

    def committed(self, change: Change[Any] | None, complete: bool) -> None:
        if change and (self._current or self._last):
            self._current, self._last = (
                _amended(self._current, change),
                _amended(self._last, change),
            )
        # A worker that joins a relay during an outage gets the error first, and then the snapshot.
        store = self._store()
        if complete and not self._current and (error := store.state.error):
            self.failed(error, store.snapshot)

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        proven_at, current = self._store().state.proven_at, self._current
        if current:
            self._current = current._replace(proven_at=min(proven_at, current.proven_at))
        elif isinstance(error, Unavailable) and snapshot:
            self._current = Outage(snapshot, proven_at)
        elif isinstance(error, Unavailable) and (before := self.recall()):
            self._current = before._replace(expires_records=True, forget_at=math.inf)
        elif isinstance(error, Unavailable) and snapshot is None:
            self.failed_at_first = True

    def refreshed(self) -> None:
        if (current := self._current) and self._store().state.error is None:
            if self._is_real(current):
                self._last = current._replace(forget_at=now() + self._settings.ttl)
            self._current = None

    def recall(self) -> Outage | None:
        """The outage whose instances may stand in for those that are missing now."""
        current, last = self._current, self._last
        if current and self._is_real(current):
            return current
        return last if last and now() < last.forget_at else None

    def _is_real(self, outage: Outage) -> bool:
        long = now() - outage.proven_at >= LEASE_LEFT * self._settings.ttl
        return bool(outage.snapshot) and (long or outage.expires_records)
