"""Freshness proofs. Only a proof or a full read makes a watcher LIVE.

At time T the checker takes a mark: the registry's revision, from a quorum. Once the watch's cursor
reaches the mark, the snapshot is known to have been current at T. The cursor of a quiet target
never gets there, so the registry is then asked to confirm that the target has not changed. If it
has changed and the cursor still does not move, the stream is dead.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from .._connection import Link
from .._model import DiscoveryError, Diverged, Overloaded, Unavailable, as_discovery_error
from .._threads import StepThread, jitter, now
from ..backend import Position, Stream, Target
from .store import Store

LARGE = 1000  # from this many entries on, a confirmation is costly for the server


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
        """Say how a watch whose cursor is now at `revision` is doing. Call it once per check.

        One that is `busy` with its listeners may have events waiting, so it is not standing still.
        """
        if revision >= self.revision:
            return Verdict.REACHED
        self._stalls = self._stalls + 1 if revision == self._last_seen and not busy else 0
        self._last_seen = revision
        return (Verdict.MOVING, Verdict.STILL, Verdict.STUCK)[min(self._stalls, 2)]


@attrs.define(eq=False)
class OpenStream:
    """One stream, for as long as a watch follows it."""

    target: Target
    store: Store[Any]
    link: Link
    batches: Stream
    audit_at: float
    interrupted: bool = False
    reason: DiscoveryError | None = None

    @property
    def position(self) -> Position:
        assert self.store.position is not None
        return self.store.position

    def interrupt(self, reason: DiscoveryError | None) -> None:
        """End the stream. With a reason the watch recovers from that, and without one it audits."""
        if not self.interrupted:
            self.reason, self.interrupted = reason, True
            self.batches.close()


@attrs.define(eq=False)
class _Proof:
    """The checker's progress with one stream."""

    stream: OpenStream
    mark: Mark | None = None
    check_at: float = 0.0
    ever_proven: bool = False

    @property
    def audit_at(self) -> float:
        """Each stream is proven once first, so frequent audits cannot starve the proofs."""
        return self.stream.audit_at if self.ever_proven else math.inf


class FreshnessChecker:
    """One thread that proves all of a client's watches, each about four times per `ttl`."""

    def __init__(self, period: float, endpoints: int) -> None:
        self._endpoints = endpoints
        self._period = period
        self._lock = threading.Lock()
        self._proofs: set[_Proof] = set()
        self._shared: tuple[Link, Mark] | None = None
        self._pace = period
        self.thread = StepThread("freshness", self._step)

    @contextlib.contextmanager
    def checking(self, stream: OpenStream) -> Iterator[None]:
        proof = _Proof(stream)
        with self._lock:
            self._proofs.add(proof)
        self.thread.start()
        self.thread.wake()
        try:
            yield
        finally:
            with self._lock:
                self._proofs.remove(proof)

    def hurry(self) -> None:
        """Start each watch's next proof now. One that is under way keeps its pace."""
        for proof in self._active():
            if proof.mark is None:
                proof.check_at = 0.0
        self.thread.wake()

    def _active(self) -> list[_Proof]:
        with self._lock:
            return [proof for proof in self._proofs if not proof.stream.interrupted]

    def _step(self) -> float | None:
        # Proofs that are nearly due start now. So they fall into step, and share a wake-up.
        self._pace, self._shared = jitter(self._period), None
        for proof in sorted(self._active(), key=lambda proof: proof.check_at):
            early = 0.0 if proof.mark else self._period / 4
            if proof.audit_at <= now():
                proof.stream.interrupt(None)
            elif proof.check_at - early <= now() and not proof.stream.interrupted:
                try:
                    delay = self._check(proof)
                    proof.check_at = now() + delay
                except Exception as error:
                    self._failed(proof, as_discovery_error(error))
        times = [min(proof.check_at, proof.audit_at) for proof in self._active()]
        return max(0.0, min(times) - now()) if times else None

    def _check(self, proof: _Proof) -> float:
        """Take one step of a proof. Return the seconds until the next."""
        stream = proof.stream
        busy_since = stream.store.listeners.busy_since
        if busy_since is not None and now() - busy_since > self._period:
            proof.mark = None
            stream.store.fail(
                DiscoveryError("a listener is blocking the watch: use changes() for slow work")
            )
            return self._period / 2
        if proof.mark is None:
            held = stream.position
            proof.mark = self._take_mark(stream, held)
            if proof.mark.revision < held.revision:
                if self._confirm(proof):
                    return self._pace
                raise Diverged(
                    f"{stream.link.endpoint} went back from revision {held.revision} to"
                    f" {proof.mark.revision}: the cluster was wiped or restored. Reading it again."
                )
        mark = proof.mark
        verdict = mark.judge(stream.position.revision, busy=busy_since is not None)
        if verdict is Verdict.REACHED:
            if not stream.interrupted:
                proof.mark, proof.ever_proven = None, True
                stream.store.prove(mark.taken_at)
            return self._pace - (now() - mark.taken_at)
        asked = now()
        if verdict is not Verdict.MOVING and self._confirm(proof):
            # etcd reads every key for that, so a large target rests longer, if there is time.
            spare = self._pace - 2 * (now() - asked) if stream.position.size >= LARGE else 0.0
            return self._pace / 2 + max(0.0, spare)
        if verdict is Verdict.STUCK:
            raise Diverged(
                f"the stream from {stream.link.endpoint} is open, but does not deliver the changes"
                f" up to revision {mark.revision}. Reading them instead."
            )
        return self._period / 2

    def _take_mark(self, stream: OpenStream, held: Position) -> Mark:
        """Reuse another watch's recent mark, unless this watch's cursor is already past it."""
        if self._shared:
            link, mark = self._shared
            recent = now() - mark.taken_at < self._period / 4
            if link is stream.link and recent and mark.revision >= held.revision:
                return Mark(mark.taken_at, mark.revision)
        mark = Mark(now(), stream.link.connection.probe(stream.target))
        if stream.link.connection.has_one_revision:
            self._shared = stream.link, mark
        return mark

    def _confirm(self, proof: _Proof) -> bool:
        """Ask if the target is unchanged. That moves the cursor up, ahead of any compaction."""
        stream = proof.stream
        position, asked = stream.position, now()
        revision = stream.link.connection.confirm(stream.target, position)
        if revision is not None and not stream.interrupted:
            proof.mark, proof.ever_proven = None, True
            stream.store.confirm(position, revision, asked)
        return revision is not None

    def _failed(self, proof: _Proof, error: DiscoveryError) -> None:
        stream = proof.stream
        if stream.interrupted:
            return
        if isinstance(error, Overloaded) and self._endpoints == 1:
            stream.store.fail(error)  # a new stream would only add to the load
            proof.check_at = now() + self._period
        elif isinstance(error, Unavailable):
            # All watches leave the endpoint now, or each would wait for a timeout of its own.
            for other in self._active():
                if other.stream.link.endpoint == stream.link.endpoint:
                    other.stream.interrupt(Unavailable(str(error)))
        else:
            stream.interrupt(error)
