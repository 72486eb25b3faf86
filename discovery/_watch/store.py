"""A watch's snapshot, how recently it was proven current, and who is told about either."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic

from .._model import (
    Batch,
    Change,
    DiscoveryError,
    Diverged,
    Endpoint,
    Malformed,
    Members,
    Settings,
    Snapshot,
    State,
    Status,
    Target,
    Unavailable,
    V,
    difference,
    edit,
    overdue,
    replace,
    state_of,
)
from .._threads import CallbackPool, Clock, Condition, Process, Scheduler, StateNotifier, now
from ..backend import Position
from .index import KeyIndex
from .listeners import ChangeListeners

log = logging.getLogger("discovery")


class Observer:
    """A part of the library that follows a store, such as the disk cache. It must not block."""

    def committed(self, change: Change[Any] | None, complete: bool) -> None:
        """A batch has been applied, and the listeners have yet to hear. On the watch's thread."""

    def moved(self, settings: Settings) -> None:
        """The client now has another registry, and the watcher another store."""

    def refreshed(self) -> None:
        """The registry has changed the snapshot, or proven it."""

    def restored(self, snapshot: Snapshot[Any]) -> None:
        """The store has begun to serve a snapshot from the disk cache."""

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        """The watch has met an error, and keeps serving `snapshot`."""


class Store(Generic[V]):
    """Any thread may read its attributes. Only its own methods change them.

    Each snapshot is built aside and then swapped in, so the lock is never held for long and a
    reader never sees half of a batch.
    """

    def __init__(
        self,
        target: Target | Members,
        settings: Settings,
        scheduler: Scheduler,
        pool: CallbackPool,
        clock: Clock = now,
    ) -> None:
        self.snapshot: Snapshot[V] | None = None
        self.position: Position | None = None
        """None until the first sync, even if there is a snapshot from the cache or a parent."""
        self.proven_at = -math.inf
        self.first_sync_at = math.inf
        self.error: DiscoveryError | None = None
        self.closed = self.from_cache = False
        self.inherited: tuple[Snapshot[V], float, bool] | None = None
        """A parent's snapshot, `proven_at` and `from_cache`, until there is a snapshot."""
        self._target = target
        self._ttl = settings.ttl
        self._clock = clock
        self._process = Process()
        self._index = KeyIndex(target, settings)
        self._endpoint: str | None = None
        self._shared = False
        self._resumes = self._resyncs = self._repairs = 0
        self._proven_before_skip = math.inf  # `proven_at` before `confirm` moved the cursor up
        self._changed = Condition()
        self._committing = threading.Lock()  # orders a commit and a restore from the cache
        self._observers: list[Observer] = []
        self.listeners: ChangeListeners[V] = ChangeListeners(pool)
        self.notifier = StateNotifier(
            str(target), self.status, settings.ttl, scheduler, pool, self._changed
        )

    # Reading

    def status(self) -> Status:
        # The age is worked out on the caller's thread, so a watch that is stuck cannot look LIVE.
        with self._changed:
            age = self._clock() - self.proven_at
            ttl = 0.0 if self.from_cache else self._ttl  # a snapshot from the cache is never LIVE
            state = state_of(age, ttl, known=self.snapshot is not None, closed=self.closed)
            return Status(
                state=state,
                age=age,
                last_error=self.error or (self._why_stale(age) if state is State.STALE else None),
                endpoint=self._endpoint,
                revision=self.position.revision if self.position else 0,
                entries=len(self.snapshot or ()),
                skipped=len(self._index.malformed),
                resumes=self._resumes,
                resyncs=self._resyncs,
                repairs=self._repairs,
                shared=self._shared,
            )

    @property
    def bulk(self) -> int:
        """What reading the target costs: one for each entry, and for each kilobyte."""
        return len(self._index) + self._index.bytes // 1000

    @property
    def malformed(self) -> Mapping[str, Malformed]:
        """The records that are left out. Only the watch's thread may look into it."""
        return self._index.malformed

    def wait_for(self, condition: Callable[[], object], deadline: float = math.inf) -> None:
        """Block until `condition` holds, the store is closed, or the deadline has passed."""
        with self._changed:
            while not (self.closed or condition()) and (left := deadline - self._clock()) > 0:
                self._changed.wait(min(left, 3600))

    def wake_waiters(self) -> None:
        """Make `wait_for` test again a condition that depends on more than this store."""
        with self._changed:
            self._changed.notify_all()

    def matches(self, batch: Batch) -> bool:
        assert self.snapshot is not None
        return self._index.matches(batch, self.snapshot)

    def observe(self, observer: Observer) -> None:
        self._observers.append(observer)

    # New contents

    def commit(self, batch: Batch, read_at: float | None = None) -> None:
        """Replace the snapshot, and then call the listeners. Runs on the watch's thread.

        `read_at` is when the batch was requested, if it is a quorum read and so its own proof.
        """
        self._commit(batch, read_at, well=True, newest=math.inf)

    def adopt(self, batch: Batch, proven_at: float, *, well: bool, known: float) -> bool:
        """Commit a relay's batch. Unless the relay's watch is `well`, the error stays.

        Return False instead if the cache or the parent has since given a snapshot that is newer
        than both the batch and `known`, the proof that the relay was told of.
        """
        return self._commit(batch, proven_at, well=well, newest=max(proven_at, known))

    def restore(self, snapshot: Snapshot[V], proven_at: float) -> None:
        """Serve a snapshot from the disk cache as STALE, unless the registry has answered."""
        if self.snapshot is None:
            with self._committing:
                if self.snapshot is None and (first := difference(None, snapshot)):
                    self._seed(snapshot, proven_at, from_cache=True)
                    self.notifier.check()
                    self.listeners.deliver(first)

    def inherit(self, parent: "Store[V]") -> None:
        """Take over from the parent process. Its locks may be held for ever, so none is taken."""
        proven_at, snapshot = parent.proven_at, parent.snapshot
        self.inherited = (
            parent.inherited if snapshot is None else (snapshot, proven_at, parent.from_cache)
        )
        self.listeners.inherit(parent.listeners)
        self.notifier.inherit(parent.notifier)

    def serve_inherited(self, max_age: float = math.inf) -> None:
        """Serve the parent's snapshot, unless the registry has answered. This never blocks."""
        if (inherited := self.inherited) and self._committing.acquire(blocking=False):
            try:
                snapshot, proven_at, from_cache = inherited
                if self.snapshot is None and self._clock() - proven_at < max_age:
                    self.listeners.begin_with(snapshot)
                    self._seed(snapshot, proven_at, from_cache=from_cache)
                    self.notifier.check()
            finally:
                self._committing.release()

    # Freshness

    def prove(self, at: float) -> None:
        """Note that the snapshot was current at the time `at`."""
        with self._changed:
            self.proven_at, self.error = max(at, self.proven_at), None
        self._report_proof()

    def confirm(self, position: Position, revision: int, at: float) -> None:
        """Note that at the time `at`, at `revision`, the registry held what `position` has.

        This moves the cursor to `revision`, unless a batch has been committed since `position`.
        """
        with self._changed:
            if self.position is position:
                self.position = position._replace(revision=revision)
                self._proven_before_skip = min(self._proven_before_skip, self.proven_at)
                self.proven_at, self.error = max(at, self.proven_at), None
        self._report_proof()

    def adopt_proof(self, snapshot: Snapshot[V], revision: int, at: float, *, well: bool) -> None:
        """Take a relay's proof of `snapshot`, unless that has been replaced.

        Unless the relay's watch is `well`, the error stays.
        """
        with self._changed:
            if (position := self.position) and self.snapshot is snapshot:
                if position.revision != revision:
                    self.position = position._replace(revision=revision)
                self.proven_at, self.error = max(at, self.proven_at), None if well else self.error
        if well:
            self._report_proof()

    def backdate(self, seconds: float) -> None:
        """For tests: make the last proof this much older."""
        with self._changed:
            self.proven_at -= seconds
        if error := self.error:
            self.fail(error)
        self.notifier.check()

    # What else the status reports

    def note_endpoint(self, endpoint: Endpoint | str) -> None:
        self._endpoint = str(endpoint)

    def note_shared(self, shared: bool) -> None:
        self._shared = shared

    def note_recoveries(self, resumes: int = 0, resyncs: int = 0, repairs: int = 0) -> None:
        with self._changed:
            self._resumes += resumes
            self._resyncs += resyncs
            self._repairs += repairs

    def note_full_read(self) -> None:
        """Count a full read as a resync, unless it is the first sync."""
        if self.position is not None:
            self.note_recoveries(resyncs=1, repairs=isinstance(self.error, Diverged))

    def fail(self, error: DiscoveryError) -> None:
        self.serve_inherited()
        with self._changed:
            first, self.error = type(self.error) is not type(error), error
            self._changed.notify_all()
        log.log(logging.WARNING if first else logging.DEBUG, "watching %s: %s", self._target, error)
        for observer in self._observers:
            observer.failed(error, self.snapshot)

    def close(self) -> None:
        self.closed = True  # first, in case a signal handler has interrupted the lock's holder
        self.wake_waiters()
        self.listeners.clear()
        self.notifier.check()

    def _commit(self, batch: Batch, read_at: float | None, well: bool, newest: float) -> bool:
        with self._committing:
            proven_at = self.proven_at
            if self.position is None and proven_at > newest:
                return False
            change = self._apply(batch, read_at, well)
            # A large batch releases the GIL now and then, so another greenlet may have forked.
            self._process.park_if_inherited()
            for observer in self._observers:
                observer.committed(change, batch.complete)
            if batch.complete or self.proven_at < proven_at:
                self.notifier.check()
            if change:
                self.listeners.deliver(change)
        for observer in self._observers:
            observer.refreshed()
        return True

    def _apply(self, batch: Batch, read_at: float | None, well: bool) -> Change[V] | None:
        old = self.snapshot
        values = self._index.apply(batch)
        if batch.complete or old is None:
            change = replace(old, values, batch.revision)
        else:
            change = edit(old, values, batch.revision)
        snapshot = change.snapshot if change else old
        assert snapshot is not None
        with self._changed:
            if self.position is None:
                self.first_sync_at = self._clock()
            elif not batch.complete and batch.revision <= self.position.revision:
                # `confirm` moved the cursor past events that were late and that cancel out. While
                # they are replayed, the snapshot is not the one that was confirmed.
                self.proven_at = min(self.proven_at, self._proven_before_skip)
            self._proven_before_skip = math.inf
            self.snapshot, self.inherited = snapshot, None
            self.position = Position(batch.revision, snapshot, len(self._index))
            if read_at is not None:
                self.proven_at, self.from_cache = read_at, False
                self.error = None if well else self.error
            self._changed.notify_all()
        return change

    def _seed(self, snapshot: Snapshot[V], proven_at: float, *, from_cache: bool) -> None:
        with self._changed:
            self.snapshot, self.proven_at, self.from_cache = snapshot, proven_at, from_cache
            self.inherited = None
            self._changed.notify_all()
        if from_cache:
            for observer in self._observers:
                observer.restored(snapshot)

    def _why_stale(self, age: float) -> DiscoveryError:
        if self.position is not None:
            return overdue("freshness proof", age)
        source = "the disk cache" if self.from_cache else "the parent process"
        return Unavailable(f"the registry has not answered yet, so the snapshot is from {source}")

    def _report_proof(self) -> None:
        self.notifier.check()
        for observer in self._observers:
            observer.refreshed()
