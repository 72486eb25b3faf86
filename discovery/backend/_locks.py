"""Taking and leaving a lock, and what a backend says about one."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._model import AccessDenied, Prefix, Refused, SessionExpired
from ._capabilities import Sessions, missing


class Holder(NamedTuple):
    session: str
    token: int
    """The fencing token, which is higher than that of every earlier holder."""
    value: bytes


class LockView(NamedTuple):
    """A lock's state as a quorum has it, seen by one session or by an observer with none."""

    holder: Holder | None
    revision: int
    changes: Prefix
    """A prefix whose keys change whenever the holder does. Observers watch it."""
    turn: Prefix
    """A prefix whose keys change before this session's turn comes. A waiter watches it."""
    queued: bool = False
    """Whether this session waits in line, and so has nothing more to write."""
    retry_after: float = math.inf
    """Seconds after which to look again, if the turn can come without any change to the keys."""
    is_abandoned: bool = False
    """Whether the holder seems to be gone, which only a wait of `retry_after` can prove.

    A waiter then waits that long even past its timeout. Otherwise a caller that tries only once
    would never get the lock.
    """

    @classmethod
    def of_queue(
        cls, name: str, contenders: Iterable[Holder], session: str | None, revision: int
    ) -> "LockView":
        """Build the view of a lock with keys `<name>/<session>`. The lowest token holds it."""
        line = sorted(contenders, key=lambda each: each.token)
        sessions, everyone = [each.session for each in line], Prefix(f"{name}/")
        place = sessions.index(session) if session in sessions else 0
        turn = Prefix(f"{name}/{sessions[place - 1]}") if place else everyone
        return cls(line[0] if line else None, revision, everyone, turn, queued=place > 0)


class Locks(Sessions):
    """The methods of `Capability.LOCKS`. The optional `follow_lock` is on `Connection`."""

    def open_lock_session(self, ttl: float) -> str:
        """Open a session for one lock. After each renewal, nobody else gets the lock for `ttl`."""
        raise missing("open_lock_session")

    def view_lock(self, name: str, session: str | None) -> LockView:
        raise missing("view_lock")

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        """Take the lock or a place in line, or raise `SessionExpired`. It must be idempotent."""
        raise missing("contend")

    def leave_lock(self, name: str, session: str) -> bool:
        """Give up the lock or the place in line, and return whether the session still had it."""
        raise missing("leave_lock")

    def end_locks(self, claims: Sequence[tuple[str, str]]) -> None:
        """For each (name, session) pair, leave the lock and close the session."""
        for name, session in claims:
            # Whatever cannot be ended is gone already, or expires.
            with contextlib.suppress(AccessDenied, Refused):
                self.leave_lock(name, session)
            with contextlib.suppress(AccessDenied, Refused, SessionExpired):
                self.close_session(session)
