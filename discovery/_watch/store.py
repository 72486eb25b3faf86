"""A watch's snapshot, when it was last proven current, and the reporting of changes to both."""

import logging
import math
from collections.abc import Callable
from typing import Any, Generic

from .._config import Settings
from .._model import (
    Batch,
    Change,
    DiscoveryError,
    Snapshot,
    StaleSnapshot,
    State,
    Status,
    Unavailable,
    V,
    Watched,
    edit,
    overdue,
    parse_seconds,
    replace,
    state_of,
)
from .._threads import CallbackPool, Condition, Process, Scheduler, StateNotifier, now
from ..backend import Position
from .index import KeyIndex
from .listeners import ChangeListeners
from .state import Aged, Changed, Event, Failed, Proved, WatchState, advance

log = logging.getLogger("discovery")


class Observer:
    """A part of the library that follows a store, such as the disk cache. It must not block."""

    def for_source(self, index: int, settings: Settings) -> "Observer":
        """Return an observer for the store of one of the registries behind this store."""
        return Observer()

    def committed(self, change: Change[Any] | None, complete: bool) -> None:
        """Called on the watch's thread after a batch is applied, before any listener is called."""

    def moved(self, settings: Settings) -> None:
        """Called when the client moves to another registry, and the watcher gets a new store."""

    def refreshed(self) -> None:
        """Called when the registry has changed the snapshot, or proven it current."""

    def restored(self, snapshot: Snapshot[Any]) -> None:
        """Called when the store begins to serve a snapshot from the disk cache."""

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        """Called when the watch meets an error. It keeps serving `snapshot`."""


class Store(Generic[V]):
    """Holds a watch's `state`. Any thread may read it, and `apply` is the only way to change it.

    Each snapshot is built aside and then swapped in, so the lock is never held for long and a
    reader never sees half of a batch.
    """

    def __init__(
        self,
        target: Watched,
        settings: Settings,
        scheduler: Scheduler,
        pool: CallbackPool,
        parent: "Store[V] | None" = None,
        subject: str | None = "",
    ) -> None:
        """`parent` is the store inherited in a fork. Its locks may be held, so none is taken.

        `subject` names the store in the log, and defaults to the target. None turns logging off.
        """
        self.state: WatchState = parent.state.for_a_child() if parent else WatchState()
        self.snapshot: Snapshot[V] | None = None
        """The same as `state.snapshot`. It saves `select()` an attribute lookup."""
        self.first_sync_at = math.inf
        self.closed = False
        self.index = KeyIndex(target, settings)
        self._subject = str(target) if subject == "" else subject
        self.settings = settings
        self._target = target
        self._ttl = settings.ttl
        self._process = Process()
        self._changed = Condition()
        self._observers: list[Observer] = []
        self.listeners: ChangeListeners[V] = ChangeListeners(pool)
        self.notifier = StateNotifier(
            self._subject, self.status, settings.ttl, scheduler, pool, self._changed
        )
        if parent:
            self.listeners.inherit(parent.listeners)
            self.notifier.inherit(parent.notifier)

    def status(self) -> Status:
        # The age is worked out on the caller's thread, so a watch that is stuck cannot look LIVE.
        held = self.state
        age = now() - held.proven_at
        ttl = 0.0 if held.from_cache else self._ttl  # a snapshot from the cache is never LIVE
        state = state_of(age, ttl, known=held.snapshot is not None, closed=self.closed)
        resumes, resyncs, repairs = held.recoveries
        return Status(
            state=state,
            age=age,
            last_error=held.error or (_why_stale(held, age) if state is State.STALE else None),
            endpoint=held.endpoint,
            revision=held.position.revision if held.position else 0,
            entries=len(held.snapshot or ()),
            skipped=len(self.index.malformed),
            resumes=resumes,
            resyncs=resyncs,
            repairs=repairs,
            shared=held.shared,
        )

    def require_age(self, max_age: float) -> None:
        if (status := self.status()).age > parse_seconds("max_age", max_age):
            raise StaleSnapshot(
                f"{self._target} was last known to be current {status.age:.1f} s ago, which is more"
                f" than max_age={max_age}: {self.state.error or 'the next proof is not in yet'}"
            ) from self.state.error

    def wait_for(self, condition: Callable[[], object], deadline: float = math.inf) -> None:
        """Block until `condition` holds, the store is closed, or the deadline has passed."""
        self._changed.wait_until(lambda: self.closed or condition(), deadline)

    def wake_waiters(self) -> None:
        """Make `wait_for` test again a condition that depends on more than this store."""
        with self._changed:
            self._changed.notify_all()

    def serve_inherited(self, max_age: float) -> None:
        """In a forked child, begin with the parent's snapshot if that is recent enough."""
        if (inherited := self.state.inherited) and now() - inherited.proven_at < max_age:
            self.apply(inherited)

    def observe(self, observer: Observer) -> None:
        self._observers.append(observer)

    def apply(self, event: Event, failure: Failed | None = None) -> None:
        """Apply an event, and any `failure` in the same step, so the error never seems to clear.

        Only the watch's thread may apply a `Changed`, which calls the listeners, and raises
        `Refused` if the batch is over a limit. No other event blocks.
        """
        values = self.index.apply(event.batch) if isinstance(event, Changed) else {}
        while True:
            base, change, result = self.snapshot, None, None
            if isinstance(event, Changed):
                change, result = self._build(base, values, event.batch)
            with self._changed:
                if result and self.snapshot is not base:  # a snapshot was restored meanwhile
                    continue
                before, after = self.state, advance(self.state, event, result)
                self._publish(after := advance(after, failure) if failure else after)
            break
        self._report(event, before, after, change)

    def close(self) -> None:
        self.closed = True  # first, in case a signal handler has interrupted the lock's holder
        self.wake_waiters()
        self.listeners.clear()
        self.notifier.check()

    def _build(
        self, base: Snapshot[V] | None, values: dict[str, Any], batch: Batch
    ) -> tuple[Change[V] | None, Position]:
        if batch.complete or base is None:
            change = replace(base, values, batch.revision)
        else:
            change = edit(base, values, batch.revision)
        snapshot = change.snapshot if change else base
        assert snapshot is not None
        # A large batch releases the GIL now and then, so another greenlet may have forked.
        self._process.park_if_inherited()
        return change, Position(batch.revision, snapshot, len(self.index), batch.context)

    def _publish(self, state: WatchState) -> None:
        before = self.state
        if state.position and state.snapshot is not before.snapshot:
            self.listeners.is_delivery_due = True
        if state.position and not before.position:
            self.first_sync_at = now()
        elif state.snapshot is not None and before.snapshot is None:
            self.listeners.begin_with(state.snapshot)
        self.snapshot, self.state = state.snapshot, state  # in this order, no age is understated
        if state.from_cache and before.snapshot is None and state.snapshot is not None:
            for observer in self._observers:  # under the lock, or the first sync could overtake it
                observer.restored(state.snapshot)
        self._changed.notify_all()

    def _report(
        self, event: Event, before: WatchState, after: WatchState, change: Change[V] | None
    ) -> None:
        """Tell the observers, the log and the listeners what is new."""
        batch = event.batch if isinstance(event, Changed) and after.position else None
        if batch:
            for observer in self._observers:
                observer.committed(change, batch.complete)
        if (error := after.error) and (error is not before.error or isinstance(event, Aged)):
            level = logging.DEBUG if type(error) is type(before.error) else logging.WARNING
            if self._subject:
                log.log(level, "watching %s: %s", self._subject, error)
            for observer in self._observers:
                observer.failed(error, after.snapshot)
        if after.proven_at != before.proven_at or (batch and batch.complete):
            self.notifier.check()
        if batch and change:
            self.listeners.deliver(change)
        if batch or isinstance(event, Proved):
            for observer in self._observers:
                observer.refreshed()


def _why_stale(state: WatchState, age: float) -> DiscoveryError:
    if state.position is not None:
        return overdue("freshness proof", age)
    source = "the disk cache" if state.from_cache else "the parent process"
    return Unavailable(f"the registry has not answered yet, so the snapshot is from {source}")
