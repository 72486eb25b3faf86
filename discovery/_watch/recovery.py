"""How a watch stays in step with the registry, and how it recovers.

    READ -----------------------------------------+
                                                  v
    RESUME -> FOLLOW_RESUMED -> AUDIT_VALUES -> FOLLOW <-> AUDIT

    any step --the connection fails-----------------------------------------------> RESUME
    any step --a compaction (`HistoryGone`), or the copy is wrong (its `Diverged`)--> READ

A watch begins at READ. Its *cursor* is the revision up to which it has every change, and RESUME
goes on from there. After an error, loop.py reports it and backs off, and the next step is taken on
whichever endpoint is then current. A watch also goes to RESUME, instead of an audit, when a
preferred endpoint has recovered.

A silent stream looks the same as a dead one, so the watch's thread never judges its own stream. The
freshness checker does, through a `Follower`, which stands for the watch while it keeps one
connection. The checker interrupts the follower's stream when an audit is due, and ends the follower
when a proof fails.
"""

import enum
import math
import time
from collections.abc import Callable
from typing import Any

from .._config import Settings
from .._connection import Failover, Link
from .._model import Batch, Diverged, HistoryGone, Refused, Target, Unavailable
from .._threads import jitter, now
from ..backend import Connection
from .follower import Follower
from .freshness import FreshnessChecker
from .loop import Source
from .state import Changed, Connected, Proved, Recovered
from .store import Store

IDLE_REPLY_PAUSE = 0.05


class Step(enum.Enum):
    READ = enum.auto()
    """Replace the copy by a full read: the first sync, or a resync."""
    RESUME = enum.auto()
    """After a reconnect, check by keys and versions that the registry's history is still ours."""
    FOLLOW = enum.auto()
    """Apply the stream's batches until an audit is due."""
    AUDIT = enum.auto()
    """Compare keys and versions with the registry's."""
    FOLLOW_RESUMED = enum.auto()
    """Like FOLLOW, but the cluster may have been rebuilt with the same keys and versions."""
    AUDIT_VALUES = enum.auto()
    """Like AUDIT, but compare the values too, since only they reveal such a rebuild."""


class RegistrySource(Source):
    def __init__(
        self,
        target: Target,
        store: Store[Any],
        settings: Settings,
        failover: Failover,
        checker: FreshnessChecker,
    ) -> None:
        self._target = target
        self._store = store
        self._settings = settings
        self._failover = failover
        self._checker = checker
        self._next = Step.READ
        self._follower: Follower | None = None
        self._audit_at = self._next_audit()
        self._suspect_until = -math.inf
        """After a divergence, and until this time, a stream's complete states are read again."""

    def follow(self, is_over: Callable[[], bool]) -> float:
        try:
            with self._failover.use() as link:
                self._take_steps(link, is_over)
        except Exception as error:
            # After `Refused`, a resumed stream would offer the same oversized batch for ever.
            must_read = self._next is Step.READ or isinstance(error, HistoryGone | Refused)
            self._next = Step.READ if must_read else Step.RESUME
            if isinstance(error, Diverged):
                self._suspect_until = self._next_audit()
            raise
        return 0.0

    def interrupt(self) -> None:
        if follower := self._follower:
            follower.end(None)

    def step_aside(self) -> None:
        self._next = Step.READ

    def _take_steps(self, link: Link, is_over: Callable[[], bool]) -> None:
        self._store.apply(Connected(str(link.endpoint)))
        follower = self._follower = Follower(self._target, self._store, link)
        try:
            while not (is_over() or follower.ended):
                self._next = self._take(self._next, follower)
        finally:
            follower.end(None)
        if follower.reason:
            if isinstance(follower.reason, Diverged):
                self._failover.move_on(link)
            raise follower.reason

    def _take(self, step: Step, follower: Follower) -> Step:
        """Do one step's work, and return the next step."""
        link = follower.link
        match step:
            case Step.READ:
                self._read(link.connection)
                return Step.FOLLOW
            case Step.RESUME:
                self._audit(follower, values=False)
                self._store.apply(Recovered(resumes=1))
                return Step.FOLLOW_RESUMED
            case Step.FOLLOW:
                self._follow(follower)
                return Step.AUDIT
            case Step.FOLLOW_RESUMED:
                self._follow(follower)
                return Step.AUDIT_VALUES
            case Step.AUDIT | Step.AUDIT_VALUES if self._failover.has_better_than(link):
                follower.end(None)
                return Step.RESUME
            case Step.AUDIT | Step.AUDIT_VALUES:
                self._audit(follower, values=step is Step.AUDIT_VALUES)
                self._audit_at = self._next_audit()
                return Step.FOLLOW

    def _read(self, connection: Connection) -> None:
        asked = now()
        batch = connection.read(self._target)
        self._store.apply(Changed(batch, asked, is_resync=True))

    def _audit(self, follower: Follower, *, values: bool) -> None:
        """Compare the copy with the registry, and raise `Diverged` if they disagree."""
        connection, position, asked = follower.link.connection, follower.position, now()
        batch = connection.audit(self._target, position.revision, values=values)
        if batch.revision > position.revision:  # a registry without history offers the present
            self._store.apply(Changed(batch, asked))
        elif not self._store.index.matches(batch, position.snapshot):
            raise Diverged(
                f"the registry differs from what was seen at revision {position.revision}: an"
                " event was lost, or the cluster was wiped or restored. Reading it again."
            )
        elif batch.revision < position.revision:  # the same contents, in a registry that went back
            self._store.apply(Changed(batch, asked))
        elif connection.proves_by_contents:  # so this was a read of the present
            self._store.apply(Proved(asked, position, batch.revision))

    def _follow(self, follower: Follower) -> None:
        """Apply the stream's batches. Return when an audit is due, or the follower has ended."""
        link = follower.link
        stream = link.connection.follow_from(self._target, follower.position)
        ends_itself = stream.end_within(self._audit_at - now())
        follower.follow(stream, math.inf if ends_itself else self._audit_at)
        self._checker.check(follower)
        try:
            for batch in stream if follower.stream is stream else ():
                if follower.stream is not stream:
                    break
                self._receive(follower, batch)
                if follower.wants_audit:
                    with follower.auditing():
                        self._audit(follower, values=True)
            if follower.stream is stream and not ends_itself:
                raise Unavailable(f"{link.endpoint} ended the watch stream")
        except Unavailable:
            if follower.stream is stream:
                raise
        finally:
            follower.interrupt()
            stream.close()  # a follower that had already ended has not taken it

    def _receive(self, follower: Follower, batch: Batch) -> None:
        if not batch.complete:
            self._store.apply(Changed(batch))
            return
        position = follower.position
        # A server that lags, or is replaying its log, can send an older or an empty state.
        doubtful = batch.revision < position.revision or (position.size and not batch.entries)
        if doubtful or now() < self._suspect_until:
            asked = now()
            self._store.apply(Changed(follower.link.connection.read(self._target), asked))
        else:
            self._store.apply(Changed(batch))
        if batch.revision <= position.revision:
            time.sleep(IDLE_REPLY_PAUSE)  # never spin on a server that does not block

    def _next_audit(self) -> float:
        """Return the time of the next audit, early enough to finish a repair in the interval."""
        return now() + jitter(0.9 * self._settings.audit_interval)
