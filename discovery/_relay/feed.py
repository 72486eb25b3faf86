"""One watch in the relay, and the workers that follow it."""

import itertools
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from .._formats import Malformed
from .._model import AccessDenied, Change, DiscoveryError, Refused, Service, Snapshot
from .._sharing import (
    FRAME_BYTES,
    Commit,
    FeedDescription,
    Problem,
    Report,
    Subject,
    encode_rows,
    frame,
)
from .._threads import CallbackPool, now
from .._watch import Observer, WatchManager
from .peer import Peer

MAX_HISTORY = 2**18  # bytes of recent changes, for workers that are a little behind

_versions = itertools.count(1)  # unique in the relay, so that no report fits another feed's state


@attrs.define
class _Subscriber:
    proven_since: float
    """The first state that this worker gets must have been proven current at this time or later."""
    version: int = 0


class _Step(NamedTuple):
    version: int
    frames: list[bytes]
    size: int


class _Whole(NamedTuple):
    frames: list[bytes]
    revision: int
    report: Report


class Feed(Observer):
    """Sends one watch's changes to its workers, encoding each change only once.

    A worker that is too far behind for the recent changes gets the whole state instead.
    """

    def __init__(
        self,
        subject: Subject,
        watches: WatchManager,
        pool: CallbackPool,
        on_news: Callable[[bool], None],
    ) -> None:
        """`on_news(urgent)` is called whenever there is something to report to the workers."""
        target = subject.target
        self.unused_since: float | None = now()
        self._subject = subject
        self._service = target.name if isinstance(target, Service) else ""
        self._watches = watches
        self._pool = pool
        self._on_news = on_news
        self._lock = threading.RLock()
        self._subscribers: dict[Peer, _Subscriber] = {}
        self._version = 0
        self._snapshot: Snapshot[Any] | None = None
        self._malformed: Mapping[str, Malformed] = {}
        self._proven_at = self._announced = self._failed_at = self._retried_at = -math.inf
        self._problem: Problem | None = None
        self._history: dict[int, _Step] = {}  # by the version that each step starts from
        self._history_bytes = 0
        self._whole: _Whole | None = None
        self._encoding = False
        self._watch = watches.create(target, [self], None)
        self._store = self._watch.store

    def add(self, peer: Peer, max_age: float) -> None:
        subscriber = _Subscriber(now() - max_age)
        self._watches.start(self._watch)
        with self._lock:
            self._subscribers[peer], self.unused_since = subscriber, None
            peer.send([frame(report := self.report())])
            self._advance(peer, subscriber)
        if self._is_denied:  # the rights may have been fixed since
            self._retried_at = now()
            self._watch.loop.retry()
        if report.version and report.proven_at < subscriber.proven_since:
            self._watches.checker.hurry()

    def remove(self, peer: Peer) -> None:
        with self._lock:
            del self._subscribers[peer]
            if not self._subscribers:
                self.unused_since = now()

    def drained(self, peer: Peer) -> None:
        with self._lock:
            self._advance(peer, self._subscribers[peer])

    def close(self) -> None:
        self._watches.stop(self._watch)

    def report(self) -> Report:
        with self._lock:
            state = self._store.state
            if state.snapshot is self._snapshot:  # or else the proof may be of the next version
                self._proven_at = state.proven_at
            return Report(
                subject=self._subject,
                at=now(),
                version=self._version,
                proven_at=self._proven_at,
                problem=Problem.of(state.error),
                failed_at=self._failed_at,
                revision=state.position.revision if state.position else 0,
                endpoint=state.endpoint,
                recoveries=state.recoveries,
            )

    def describe(self) -> FeedDescription:
        with self._lock:
            entries = None if self._snapshot is None else len(self._snapshot)
            counts = len(self._subscribers), entries, len(self._malformed)
            return FeedDescription(self.report(), self._watches.settings.ttl, *counts)

    @property
    def _is_denied(self) -> bool:
        return isinstance(self._store.state.error, AccessDenied | Refused)

    # From the watch

    def committed(self, change: Change[Any] | None, complete: bool) -> None:
        before, malformed = self._malformed, self._store.index.malformed
        if change is None and malformed == before:
            return
        frames = None
        try:
            if self._subscribers and self._version:
                edits: dict[str, Any] = {key: None for key in before if key not in malformed}
                if change:
                    edits |= {**dict.fromkeys(change.removed), **change.added, **change.updated}
                edits |= {key: bad for key, bad in malformed.items() if before.get(key) != bad}
                frames = encode_rows(self._service, edits.items())
        finally:  # without frames, the workers get the whole state
            self._publish(frames, mergeable=complete)

    def refreshed(self) -> None:
        recovered = self._problem is not None and self._store.state.error is None
        if recovered:
            self._problem = None
        if recovered or self._store.state.proven_at != self._announced:
            self._announced = self._store.state.proven_at
            self._advance_all()
            self._on_news(recovered)

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        before, self._problem = self._problem, Problem.of(error)
        is_awaited, self._failed_at = self._failed_at < self._retried_at, now()
        self._on_news(is_awaited or self._problem != before)

    # To the workers

    def _publish(self, frames: list[bytes] | None, *, mergeable: bool) -> None:
        snapshot = self._store.snapshot
        assert snapshot is not None
        with self._lock:
            base, self._version = self._version, next(_versions)
            self._snapshot, self._malformed = snapshot, dict(self._store.index.malformed)
            self._whole = None
            if frames is not None:
                frames.append(frame(Commit(False, mergeable, snapshot.revision, self.report())))
                size = sum(map(len, frames))
                frames = [b"".join(frames)] if size < FRAME_BYTES else frames  # one system call
                self._history[base] = _Step(self._version, frames, size)
                self._history_bytes += size
            self._advance_all()
            self._trim_history()

    def _trim_history(self) -> None:
        """Drop the steps that no worker can continue with, and those that are over the limit."""
        needed = {each.version for each in self._subscribers.values()}
        while self._history:
            oldest = next(iter(self._history))
            if (oldest in needed or self._encoding) and self._history_bytes <= MAX_HISTORY:
                return
            self._history_bytes -= self._history.pop(oldest).size

    def _advance_all(self) -> None:
        with self._lock:
            for peer, subscriber in self._subscribers.items():
                self._advance(peer, subscriber)

    def _advance(self, peer: Peer, subscriber: _Subscriber) -> None:
        while subscriber.version != self._version and peer.is_idle:
            if step := self._history.get(subscriber.version):
                subscriber.version = step.version
                peer.send(step.frames)
            elif not self._send_whole(peer, subscriber):
                return

    def _send_whole(self, peer: Peer, subscriber: _Subscriber) -> bool:
        whole, report = self._whole, self.report()
        # A first state is withheld after a denial, as it would be from a new client.
        if not subscriber.version and (
            report.proven_at < subscriber.proven_since or self._is_denied
        ):
            return False
        if whole and whole.report.version != report.version:
            report = whole.report
        fits = report.version > subscriber.version and report.proven_at >= subscriber.proven_since
        if not (whole and fits):
            self._pool.submit(self._encode_whole)
            return False
        subscriber.version, subscriber.proven_since = report.version, -math.inf
        peer.send([*whole.frames, frame(Commit(True, True, whole.revision, report))])
        return True

    def _encode_whole(self) -> None:
        with self._lock:
            if self._encoding or self._whole:
                return
            self._encoding = True
            snapshot, malformed, report = self._snapshot, self._malformed, self.report()
        try:
            assert snapshot is not None
            items = itertools.chain(snapshot.items(), malformed.items())
            frames = encode_rows(self._service, items)
        except BaseException:
            self._encoding = False
            raise
        with self._lock:
            self._encoding = False
            self._whole = _Whole(frames, snapshot.revision, report)
            self._advance_all()
            if report.version != self._version:
                self._whole = None
