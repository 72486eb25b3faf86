"""How a watch stays in step with the registry, and how it recovers.

    READ -----------------------------------------+
                                                  v
    RESUME -> FOLLOW_RESUMED -> AUDIT_VALUES -> FOLLOW <-> AUDIT

After an error in any state the loop backs off, takes whichever endpoint is then current, and
starts again at RESUME. It starts at READ if there is no copy yet, or the copy cannot be continued.
It also goes to RESUME, instead of an audit, when a preferred endpoint has recovered.

With `share=`, the loop follows the host's relay while there is one, and then starts at READ.

A stream that is silent looks the same as one that is dead, so this thread never judges its own.
The freshness checker does, and interrupts the stream with the reason.
"""

import enum
import math
import traceback
from typing import Any

from .._connection import Failover
from .._model import (
    Batch,
    Diverged,
    HistoryGone,
    Overloaded,
    Refused,
    Target,
    Unavailable,
    as_discovery_error,
)
from .._threads import Backoff, StepThread, jitter, now
from ..backend import Backend, Connection, Position
from .follower import Follower
from .freshness import FreshnessChecker
from .relay import RelayedWatch
from .store import Store

IDLE_REPLY_PAUSE = 0.05


class LoopState(enum.Enum):
    READ = enum.auto()
    """Replace the copy by a full read: the first sync, or a resync."""
    RESUME = enum.auto()
    """After a reconnect, check by keys and versions that the registry's history is still ours."""
    FOLLOW = enum.auto()
    """Apply the stream's batches until an audit is due."""
    AUDIT = enum.auto()
    """Compare keys and versions with the registry's."""
    FOLLOW_RESUMED = enum.auto()
    """As FOLLOW. But the cluster may have been rebuilt with the same keys at the same versions."""
    AUDIT_VALUES = enum.auto()
    """As AUDIT, with the values too, since only they show such a rebuild."""


class WatchLoop:
    def __init__(
        self,
        target: Target,
        store: Store[Any],
        backend: Backend,
        failover: Failover,
        checker: FreshnessChecker,
        relayed: RelayedWatch | None = None,
    ) -> None:
        self._target = target
        self._store = store
        self._settings = backend.settings
        self._failover = failover
        self._checker = checker
        self._relayed = relayed
        self._backoff = Backoff(reset_after=backend.settings.ttl, longest=backend.max_backoff)
        self._state = LoopState.READ
        self._follower: Follower | None = None
        self._audit_at = self._next_audit()
        self._suspect_until = -math.inf
        """A stream has been found wrong, so until then each state that one sends is read anew."""
        self.thread = StepThread(f"watch {target}", self._run_until_error)

    def registry_answered(self) -> None:
        """End a backoff that only waits for the registry to come back."""
        self.thread.wake()

    def relay_returned(self) -> None:
        if follower := self._follower:
            follower.end(None)
        self.thread.wake()

    def stop(self) -> None:
        self.thread.stop()
        if self._relayed:
            self._relayed.close()
        if follower := self._follower:
            follower.end(None)

    def _step(self, state: LoopState, follower: Follower) -> LoopState:
        """Do one state's work, and return the next state."""
        link = follower.link
        match state:
            case LoopState.READ:
                self._read(link.connection)
                return LoopState.FOLLOW
            case LoopState.RESUME:
                self._audit(link.connection, values=False)
                self._store.note_recoveries(resumes=1)
                return LoopState.FOLLOW_RESUMED
            case LoopState.FOLLOW:
                self._follow(follower)
                return LoopState.AUDIT
            case LoopState.FOLLOW_RESUMED:
                self._follow(follower)
                return LoopState.AUDIT_VALUES
            case LoopState.AUDIT | LoopState.AUDIT_VALUES if self._failover.has_better_than(link):
                follower.end(None)
                return LoopState.RESUME
            case LoopState.AUDIT | LoopState.AUDIT_VALUES:
                self._audit(link.connection, values=state is LoopState.AUDIT_VALUES)
                self._audit_at = self._next_audit()
                return LoopState.FOLLOW

    def _run_until_error(self) -> float:
        """Take steps on one connection until one fails. Return the seconds to back off."""
        try:
            if self._relayed and self._relayed.follow():
                self._state = LoopState.READ
                return 0.0
            with self._failover.use() as link:
                self._store.note_endpoint(link.endpoint)
                follower = self._follower = Follower(self._target, self._store, link)
                try:
                    while not (self.thread.stopped or follower.ended or self._has_relay):
                        self._state = self._step(self._state, follower)
                        if not follower.reason:
                            self._backoff.succeeded(now())
                finally:
                    follower.end(None)
                if follower.reason:
                    if isinstance(follower.reason, Diverged):
                        self._failover.move_on(link)
                    raise follower.reason
        except Exception as exception:
            if not self.thread.stopped:
                return self._recover(exception)
        return 0.0

    def _recover(self, exception: Exception) -> float:
        error = as_discovery_error(exception)
        traceback.clear_frames(exception.__traceback__)  # or the status would keep what was read
        # After `Refused`, a resumed stream would offer the same oversized batch for ever.
        must_read = self._state is LoopState.READ or isinstance(error, HistoryGone | Refused)
        self._state = LoopState.READ if must_read else LoopState.RESUME
        if isinstance(error, Diverged):
            self._suspect_until = self._next_audit()
        self._store.fail(error)
        delay = self._backoff.failed(now())
        if isinstance(error, Unavailable | HistoryGone) and not isinstance(error, Overloaded):
            return delay
        self.thread.pause(delay)  # an answered heartbeat would not mean that this error is over
        return 0.0

    def _read(self, connection: Connection) -> None:
        asked = now()
        batch = connection.read(self._target)
        self._store.note_full_read()
        self._store.commit(batch, read_at=asked)

    def _audit(self, connection: Connection, *, values: bool) -> None:
        """Compare the copy with the registry, and raise `Diverged` if they disagree."""
        position, asked = self._position, now()
        batch = connection.audit(self._target, position.revision, values=values)
        if batch.revision > position.revision:  # a registry without history offers the present
            self._store.commit(batch, read_at=asked)
        elif not self._store.matches(batch):
            raise Diverged(
                f"the registry differs from what was seen at revision {position.revision}: an"
                " event was lost, or the cluster was wiped or restored. Reading it again."
            )
        elif batch.revision < position.revision or connection.proves_by_contents:
            # This was a read of the present, and it has found the same contents.
            self._store.confirm(position, batch.revision, asked)

    def _follow(self, follower: Follower) -> None:
        """Apply the stream's batches. Return when an audit is due, or the follower has ended."""
        link = follower.link
        stream = link.connection.follow(self._target, self._position.revision)
        ends_itself = stream.end_within(self._audit_at - now())
        follower.follow(stream, math.inf if ends_itself else self._audit_at)
        self._checker.check(follower)
        try:
            for batch in stream if follower.stream is stream else ():
                if follower.stream is not stream:
                    break
                self._receive(link.connection, batch)
                if follower.wants_audit:
                    with follower.auditing():
                        self._audit(link.connection, values=True)
            if follower.stream is stream and not ends_itself:
                raise Unavailable(f"{link.endpoint} ended the watch stream")
        except Unavailable:
            if follower.stream is stream:
                raise
        finally:
            follower.interrupt()
            stream.close()  # a follower that had already ended has not taken it

    def _receive(self, connection: Connection, batch: Batch) -> None:
        if not batch.complete:
            self._store.commit(batch)
            return
        position = self._position
        # A server that lags, or is replaying its log, can send an older or an empty state.
        doubtful = batch.revision < position.revision or (position.size and not batch.entries)
        if doubtful or now() < self._suspect_until:
            asked = now()
            self._store.commit(connection.read(self._target), read_at=asked)
        else:
            self._store.commit(batch)
        if batch.revision <= position.revision:
            self.thread.pause(IDLE_REPLY_PAUSE)  # never spin on a server that does not block

    @property
    def _has_relay(self) -> bool:
        return self._relayed is not None and self._relayed.is_available

    @property
    def _position(self) -> Position:
        assert self._store.position is not None  # every state but READ comes after a sync
        return self._store.position

    def _next_audit(self) -> float:
        """Early enough for a repair to be over within the interval."""
        return now() + jitter(0.9 * self._settings.audit_interval)
