"""Freshness proofs: the only thing, beside a full read, that makes a watcher LIVE.

At time T the prover takes a mark, the registry's revision by a quorum. The snapshot was current
at T once the watch reaches that mark. The watch of a quiet target never does, so when it stands
still the registry is asked to confirm that nothing has changed. If something has, and the watch
still does not move, its stream is dead.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from ._backoff import jitter
from ._clock import now
from ._endpoints import Link
from ._errors import DiscoveryError, Diverged, Overloaded, Unavailable, as_discovery_error
from ._mirror import Mirror
from ._thread import StepThread
from .backend import Position, Stream, Target

LARGE = 1000  # entries, from which on a confirmation costs the server more than its round trip


class Verdict(enum.Enum):
    REACHED = enum.auto()
    MOVING = enum.auto()
    STILL = enum.auto()
    STUCK = enum.auto()


@attrs.define
class Mark:
    taken_at: float
    revision: int
    _last_seen: int | None = None
    _stalls: int = 0

    def judge(self, revision: int, *, busy: bool = False) -> Verdict:
        """Say how a watch that is now at `revision` is doing. Called once per look.

        One that is `busy` with its listeners may have events waiting, so it is not standing still.
        """
        if revision >= self.revision:
            return Verdict.REACHED
        self._stalls = self._stalls + 1 if revision == self._last_seen and not busy else 0
        self._last_seen = revision
        return (Verdict.MOVING, Verdict.STILL, Verdict.STUCK)[min(self._stalls, 2)]


@attrs.define(eq=False)
class Feed:
    """One stream, for as long as a watch follows it."""

    target: Target
    mirror: Mirror[Any]
    link: Link
    stream: Stream
    audit_at: float
    interrupted: bool = False
    reason: DiscoveryError | None = None
    mark: Mark | None = None
    look_at: float = 0.0
    proven: bool = False

    @property
    def audit_due_at(self) -> float:
        """Each stream is proven once first, so frequent audits cannot starve the proofs."""
        return self.audit_at if self.proven else math.inf

    def interrupt(self, reason: DiscoveryError | None) -> None:
        if not self.interrupted:
            self.reason, self.interrupted = reason, True
            self.stream.close()


class Prover:
    """One thread that proves all of a client's watches, each about four times per `ttl`."""

    def __init__(self, period: float, endpoints: int) -> None:
        self._endpoints = endpoints
        self._period = period
        self._lock = threading.Lock()
        self._feeds: set[Feed] = set()
        self._shared: tuple[Link, Mark] | None = None
        self._pace = period
        self.thread = StepThread("prover", self._step)

    @contextlib.contextmanager
    def proving(self, feed: Feed) -> Iterator[None]:
        with self._lock:
            self._feeds.add(feed)
        self.thread.start()
        self.thread.wake()
        try:
            yield
        finally:
            with self._lock:
                self._feeds.remove(feed)

    def hurry(self) -> None:
        """Start each watch's next proof now. One that is under way keeps its pace."""
        for feed in self._active():
            if feed.mark is None:
                feed.look_at = 0.0
        self.thread.wake()

    def _active(self) -> list[Feed]:
        with self._lock:
            return [feed for feed in self._feeds if not feed.interrupted]

    def _step(self) -> float | None:
        # Proofs that are nearly due start now. So they fall into step, and share a wake-up.
        self._pace, self._shared = jitter(self._period), None
        for feed in sorted(self._active(), key=lambda feed: feed.look_at):
            early = 0.0 if feed.mark else self._period / 4
            if feed.audit_due_at <= now():
                feed.interrupt(None)
            elif feed.look_at - early <= now() and not feed.interrupted:
                try:
                    delay = self._look(feed)
                    feed.look_at = now() + delay
                except Exception as error:
                    self._failed(feed, as_discovery_error(error))
        times = [min(feed.look_at, feed.audit_due_at) for feed in self._active()]
        return max(0.0, min(times) - now()) if times else None

    def _look(self, feed: Feed) -> float:
        """Take one step of a proof. Return the seconds until the next."""
        busy_since = feed.mirror.listeners.busy_since
        if busy_since is not None and now() - busy_since > self._period:
            feed.mark = None
            feed.mirror.fail(
                DiscoveryError("a listener is blocking the watch: use changes() for slow work")
            )
            return self._period / 2
        if feed.mark is None:
            held = self._position(feed)
            feed.mark = self._take_mark(feed, held)
            if feed.mark.revision < held.revision:
                if self._confirm(feed):
                    return self._pace
                raise Diverged(
                    f"{feed.link.endpoint} went back from revision {held.revision} to"
                    f" {feed.mark.revision}: the cluster was wiped or restored. Reading it again."
                )
        mark = feed.mark
        verdict = mark.judge(self._position(feed).revision, busy=busy_since is not None)
        if verdict is Verdict.REACHED:
            if not feed.interrupted:
                feed.mirror.replica.prove(mark.taken_at)
                self._proven(feed)
            return self._pace - (now() - mark.taken_at)
        asked = now()
        if verdict is not Verdict.MOVING and self._confirm(feed):
            # etcd reads every key for that, so a large target rests longer, if there is time.
            spare = self._pace - 2 * (now() - asked) if self._position(feed).size >= LARGE else 0.0
            return self._pace / 2 + max(0.0, spare)
        if verdict is Verdict.STUCK:
            raise Diverged(
                f"the stream from {feed.link.endpoint} is open, but does not deliver the changes"
                f" up to revision {mark.revision}. Reading them instead."
            )
        return self._period / 2

    def _take_mark(self, feed: Feed, held: Position) -> Mark:
        """Another watch's mark will do, unless this watch is past it and could not judge by it."""
        if self._shared:
            link, mark = self._shared
            recent = now() - mark.taken_at < self._period / 4
            if link is feed.link and recent and mark.revision >= held.revision:
                return Mark(mark.taken_at, mark.revision)
        mark = Mark(now(), feed.link.connection.probe(feed.target))
        if feed.link.connection.has_one_revision:
            self._shared = feed.link, mark
        return mark

    def _confirm(self, feed: Feed) -> bool:
        """Moving the cursor up also keeps a quiet target ahead of compaction."""
        position, asked = self._position(feed), now()
        revision = feed.link.connection.confirm(feed.target, position)
        if revision is not None and not feed.interrupted:
            feed.mirror.replica.confirm(position, revision, asked)
            self._proven(feed)
        return revision is not None

    def _proven(self, feed: Feed) -> None:
        feed.mark, feed.proven = None, True
        feed.mirror.proven()

    def _failed(self, feed: Feed, error: DiscoveryError) -> None:
        if feed.interrupted:
            return
        if isinstance(error, Overloaded) and self._endpoints == 1:
            feed.mirror.fail(error)  # a new stream would only add to the load
            feed.look_at = now() + self._period
        elif isinstance(error, Unavailable):
            # One timeout condemns the endpoint, or fifty watches would each wait for their own.
            for other in self._active():
                if other.link.endpoint == feed.link.endpoint:
                    other.interrupt(Unavailable(str(error)))
        else:
            feed.interrupt(error)

    @staticmethod
    def _position(feed: Feed) -> Position:
        assert feed.mirror.replica.position is not None
        return feed.mirror.replica.position
