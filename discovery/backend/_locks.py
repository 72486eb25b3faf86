"""What a backend says about a lock."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .._model import Prefix


class Holder(NamedTuple):
    session: str
    token: int
    """It is higher than that of every earlier holder."""
    value: bytes


class LockView(NamedTuple):
    """A lock as a quorum has it, seen by one session or by none."""

    holder: Holder | None
    revision: int
    changes: Prefix
    """Its keys change whenever the holder does."""
    turn: Prefix
    """Its keys change before this session's turn comes."""
    queued: bool = False
    """Whether this session waits in line, and so has nothing more to write."""
    retry_after: float = math.inf
    """Seconds, if the turn can come without any change to the keys."""

    @classmethod
    def of_queue(
        cls, name: str, contenders: Iterable[Holder], session: str | None, revision: int
    ) -> "LockView":
        """For keys `<name>/<session>`, of which the one with the lowest token holds."""
        line = sorted(contenders, key=lambda each: each.token)
        sessions, everyone = [each.session for each in line], Prefix(f"{name}/")
        place = sessions.index(session) if session in sessions else 0
        turn = Prefix(f"{name}/{sessions[place - 1]}") if place else everyone
        return cls(line[0] if line else None, revision, everyone, turn, queued=place > 0)
