"""One watch's freshness proof. Only a proof or a full read makes a watcher LIVE.

At time T the checker takes a mark: the registry's revision, from a quorum. Once the watch's cursor
reaches the mark, the snapshot is known to have been current at T. The cursor of a quiet target
never gets there, so the registry is then asked to confirm that the target has not changed. If it
has changed and the cursor still does not move, the stream is dead.

    MARK -> JUDGE -> CONFIRM -> MARK, or JUDGE again

If the endpoint fails, the proof goes to LEAVE. The watch keeps its stream until some endpoint
answers, because a member that only lacks a quorum sends the next change as soon as it has one.

Where the connection `proves_by_contents`, reaching the mark proves nothing. The snapshot is current
only if it has been confirmed since the mark last moved. A target that keeps changing would always
be ahead of a confirmation, so its watch is asked for an audit, which on such a connection reads the
present state and so is a proof in itself.

`Proof` only decides what to do next. The checker makes the requests, for many proofs at once.
"""

import enum
import math
from collections.abc import Mapping
from typing import Any

import attrs

from .._model import Diverged
from ..backend import Position
from .follower import Follower
from .state import Failed, Proved

LARGE = 1000  # from this many entries or kilobytes on, a confirmation is costly


class Phase(enum.Enum):
    MARK = enum.auto()
    JUDGE = enum.auto()
    CONFIRM = enum.auto()
    LEAVE = enum.auto()


class Verdict(enum.Enum):
    MOVING = enum.auto()
    STILL = enum.auto()
    STUCK = enum.auto()


@attrs.define
class Mark:
    taken_at: float
    revision: int
    _last_seen: int | None = None
    _stalls: int = 0

    def judge(self, revision: int, *, busy: bool = False, auditing: bool = False) -> Verdict:
        """Say how a watch that has not reached the mark is doing. Call it once per check.

        A watch that is `busy` with a batch counts as moving. A watch that is `auditing` has no
        stream, so its standing still does not count towards STUCK.
        """
        still = revision == self._last_seen and not busy
        self._stalls = self._stalls + 1 if still and not auditing else 0
        self._last_seen = revision
        return Verdict.STUCK if self._stalls > 1 else Verdict.STILL if still else Verdict.MOVING


class Proof:
    """The state of one watch's proof. `phase` is its next step, which is due at `due_at`."""

    def __init__(self, follower: Follower, period: float, due_at: float) -> None:
        self.follower = follower
        self.phase, self.due_at = Phase.MARK, due_at
        self.failure = ""
        """In the phase LEAVE, the message of the error that the endpoint failed with."""
        self._period = self._pace = period
        self._mark = Mark(0.0, 0)
        self._wanted_at = 0.0
        self._confirmed: tuple[int, Mapping[str, Any]] | None = None
        """The mark's revision at the last confirmation, and the snapshot that was confirmed."""
        self._if_changed: str | None = None
        """The error's message if the confirmation fails, or None to give the stream more time."""

    @property
    def is_large(self) -> bool:
        return self.follower.store.index.bulk >= LARGE

    @property
    def interrupt_at(self) -> float:
        """When to close the stream for an audit.

        While the endpoint is failing the audit waits, since the watch could not open a new stream.
        """
        return math.inf if self.phase is Phase.LEAVE else self.follower.interrupt_at

    def leave(self, failure: str, due_at: float) -> None:
        self.phase, self.due_at, self.failure = Phase.LEAVE, due_at, failure

    def hurry(self, now: float) -> None:
        """Start the proof now or, if it is under way, again as soon as it is done."""
        self._wanted_at = now
        if self.phase is Phase.MARK:
            self.due_at = 0.0

    def postpone(self, until: float) -> None:
        hurried, self._wanted_at = self._mark.taken_at < self._wanted_at, 0.0
        self.phase, self.due_at = Phase.MARK, 0.0 if hurried else until
        self.follower.wants_audit = False

    def marked(self, mark: Mark, cursor: int, pace: float, now: float) -> None:
        """Take in a new mark. `cursor` was read before it, and `pace` is the jittered period."""
        self._mark, self._pace = mark, pace
        if mark.revision >= cursor:
            self.judge(now)
        else:
            self.phase, self.due_at = Phase.CONFIRM, now
            self._if_changed = (
                f"{self.follower.link.endpoint} went back from revision {cursor} to"
                f" {mark.revision}: the cluster was wiped or restored. Reading it again."
            )

    def judge(self, now: float) -> None:
        follower, mark = self.follower, self._mark
        if blockage := follower.store.listeners.blockage(now, self._period):
            follower.store.apply(Failed(blockage))
            self.postpone(now + self._period / 2)
            return
        if self._has_reached_mark():
            if not follower.ended:
                follower.store.apply(Proved(mark.taken_at))
            self.postpone(max(now, mark.taken_at + self._pace))
            return
        busy, auditing = follower.is_busy, follower.stream is None
        verdict = mark.judge(follower.position.revision, busy=busy, auditing=auditing)
        if verdict is Verdict.MOVING:
            follower.wants_audit = follower.link.connection.proves_by_contents
            self.phase, self.due_at = Phase.JUDGE, now + self._period / 2
        else:
            self.phase, self.due_at, self._if_changed = Phase.CONFIRM, now, None
        if verdict is Verdict.STUCK:
            self._if_changed = (
                f"the stream from {follower.link.endpoint} is open, but does not deliver the"
                f" changes up to revision {mark.revision}. Reading them instead."
            )

    def confirmed(self, position: Position, revision: int | None, asked: float, now: float) -> None:
        """Take in the answer to a confirmation. `revision` is None if the target has changed.

        A confirmation moves the cursor up, which keeps a quiet target ahead of compaction.
        """
        self._confirmed = None if revision is None else (self._mark.revision, position.snapshot)
        if revision is not None:
            if not self.follower.ended:
                self.follower.store.apply(Proved(asked, position, revision))
            # The server reads every entry to confirm, so a large target waits longer if it can.
            spare = self._pace - 2 * (now - asked) if self.is_large else 0.0
            self.postpone(now + self._pace / 2 + max(0.0, spare))
        elif self._if_changed and self.follower.position is position:
            self.follower.end(Diverged(self._if_changed))
        elif self._if_changed:  # the cursor moved during the request, so the answer says nothing
            self.postpone(now)
        else:
            self.phase, self.due_at = Phase.JUDGE, now + self._period / 2

    def _has_reached_mark(self) -> bool:
        follower, mark = self.follower, self._mark
        if not follower.link.connection.proves_by_contents:
            return follower.position.revision >= mark.revision
        if follower.store.state.proven_at >= mark.taken_at:  # by the watch's own read
            return True
        revision, snapshot = self._confirmed or (None, None)
        return revision == mark.revision and snapshot is follower.position.snapshot
