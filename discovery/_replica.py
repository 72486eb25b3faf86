"""A watch's copy of its target, and how recently it was shown to be current."""

import logging
import math
import threading
from typing import Any, Generic

from ._clock import Clock, now
from ._errors import DiscoveryError, Unavailable
from ._pacing import paced
from ._snapshot import Change, Snapshot, V, edit, replace
from ._status import Status, state_of
from .backend import Batch, Malformed, Position

log = logging.getLogger("discovery")


class Replica(Generic[V]):
    """Only the watch thread applies batches. It builds each snapshot aside and swaps it in, so
    `changed`, the lock, is never held for long, and a reader never sees half of a batch.
    """

    def __init__(self, subject: str, ttl: float, clock: Clock = now) -> None:
        self.subject = subject
        self.changed = threading.Condition()  # re-entrant, for a close() in a signal handler
        self.snapshot: Snapshot[V] | None = None
        self.position: Position | None = None
        self.proven_at = -math.inf
        self.first_sync_at = math.inf
        self.error: DiscoveryError | None = None
        self.closed = self.from_cache = False
        self.endpoint: str | None = None
        self.resumes = self.resyncs = self.repairs = 0
        self._before_outage: tuple[Snapshot[V] | None, float] = (None, -math.inf)
        self._proven_by_stream = math.inf  # `proven_at` before the cursor was last moved up
        self._ttl = ttl
        self._clock = clock
        self._versions: dict[str, int] = {}
        self._skipped: dict[str, Malformed] = {}

    def status(self) -> Status:
        # The age is worked out here, by whoever asks, so a wedged thread cannot look healthy.
        with self.changed:
            age, ttl = self._clock() - self.proven_at, 0.0 if self.from_cache else self._ttl
            return Status(
                state=state_of(age, ttl, known=self.snapshot is not None, closed=self.closed),
                age=age,
                last_error=self.error,
                endpoint=self.endpoint,
                revision=self.position.revision if self.position else 0,
                entries=len(self.snapshot or ()),
                skipped=len(self._skipped),
                resumes=self.resumes,
                resyncs=self.resyncs,
                repairs=self.repairs,
            )

    def apply(self, batch: Batch, read_at: float | None = None) -> Change[V] | None:
        """Commit a batch, and return what it changed. A quorum read is its own proof."""
        values = self._sort_out(batch)
        if batch.complete or self.snapshot is None:
            change = replace(self.snapshot, values, batch.revision)
        else:
            change = edit(self.snapshot, values, batch.revision)
        snapshot = change.snapshot if change else self.snapshot
        assert snapshot is not None
        with self.changed:
            if self.position and not batch.complete and batch.revision <= self.position.revision:
                # The stream was not quiet but late, with changes that cancel out. While they
                # are replayed, what was confirmed about their end does not hold.
                self.proven_at = min(self.proven_at, self._proven_by_stream)
            if self.position is None:
                self.first_sync_at = self._clock()
            self._proven_by_stream = math.inf
            self.snapshot = snapshot
            self.position = Position(batch.revision, snapshot, len(self._versions))
            if read_at is not None:
                self.proven_at, self.error, self.from_cache = read_at, None, False
            self.changed.notify_all()
        return change

    def holds(self, key: str) -> bool:
        return key in self._versions

    def seed(self, snapshot: Snapshot[V], proven_at: float, *, from_cache: bool) -> None:
        """Start with a snapshot from another process. One from a file is STALE at any age."""
        with self.changed:
            self.snapshot, self.proven_at, self.from_cache = snapshot, proven_at, from_cache
            self._before_outage = snapshot, self._clock() if from_cache else -math.inf
            self.changed.notify_all()

    def before_outage(self) -> Snapshot[V] | None:
        """The last snapshot with entries from before an outage that ended less than `ttl` ago."""
        snapshot, failed_at = self._before_outage
        return snapshot if self._clock() - failed_at < self._ttl else None

    def matches(self, batch: Batch) -> bool:
        """Whether a complete batch, with values or with versions alone, is what is held."""
        assert self.snapshot is not None
        return len(batch.entries) == len(self._versions) and all(
            self._versions.get(key) == version
            and (value is None or value == self._skipped.get(key, self.snapshot.get(key)))
            for key, value, version in paced(batch.entries)
        )

    def prove(self, at: float) -> None:
        """Note that the snapshot was current at the time `at`."""
        with self.changed:
            self.proven_at, self.error = max(at, self.proven_at), None

    def confirm(self, position: Position, revision: int, at: float) -> None:
        """Note that at the time `at`, at `revision`, the registry held what `position` has."""
        with self.changed:
            if self.position is position:
                self.position = position._replace(revision=revision)
                self._proven_by_stream = min(self._proven_by_stream, self.proven_at)
                self.proven_at, self.error = max(at, self.proven_at), None

    def fail(self, error: DiscoveryError) -> None:
        with self.changed:
            first, self.error = type(self.error) is not type(error), error
            if isinstance(error, Unavailable):
                self._before_outage = self.snapshot or self.before_outage(), self._clock()
            self.changed.notify_all()
        log.log(logging.WARNING if first else logging.DEBUG, "watching %s: %s", self.subject, error)

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def _sort_out(self, batch: Batch) -> dict[str, Any]:
        """Keep the books on versions and malformed records, and return the usable values.

        Only in a batch that is not complete are there removals, as None.
        """
        known = self._skipped
        if batch.complete:
            self._versions, self._skipped = {}, {}
        versions, skipped = self._versions, self._skipped
        values: dict[str, Any] = {}
        for key, value, version in paced(batch.entries):
            versions[key], values[key] = version, value
            if type(value) is Malformed:
                if known.get(key) != value:
                    log.warning("%s: skipping the record %r: %r", self.subject, key, value.reason)
                skipped[key], values[key] = value, None
                if batch.complete:
                    del values[key]
                continue
            if value is None:
                del versions[key]
            if skipped:
                skipped.pop(key, None)
        return values
