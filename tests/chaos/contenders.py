"""Contenders for one lock, and the record of when each read `held`."""

import contextlib
import itertools
import math
import threading
import time

import attrs

from discovery import Unavailable


@attrs.define
class Hold:
    """The times lie inside the first and the last reading of True, so an overlap is a real one."""

    name: str
    token: int
    claim: object
    since: float
    until: float = -math.inf


class Contenders:
    def __init__(self):
        self.holds = []
        self.acquisitions = self.excused = self._excused_before = 0
        self.clinging = False
        """While this is set, a holder lets go only if it loses."""
        self.pinned = None
        """The name of a contender that does so anyway."""
        self._excuses, self._paused, self._inside = [], threading.Event(), set()

    def contend(self, name, lock):
        self._inside.add(name)
        try:
            with contextlib.suppress(Unavailable):
                # On Consul the quickest wins, so the others stand back until a pinned one holds.
                its_turn = self.pinned in (None, name) or self.holder(self.pinned)
                if its_turn and not self._paused.is_set() and lock.acquire(1):
                    self._hold(name, lock)
                    lock.release()
        finally:
            self._inside.discard(name)

    def holder(self, name):
        return next((h for h in self.holds[-1:] if h.name == name and h.claim.token), None)

    def excuse(self, seconds):
        """For a fault of the server that takes a lock from its holder."""
        self._excuses.append((time.monotonic(), time.monotonic() + seconds))

    @contextlib.contextmanager
    def starting_over(self):
        """A restored backup ends every session, and sets the tokens back."""
        self._paused.set()
        while self._inside:
            time.sleep(0.01)
        assert not self.complaints()
        self.holds, self._excused_before = [], self.excused
        yield
        self._paused.clear()

    def complaints(self):
        found, self.excused = [], self._excused_before
        for old, new in itertools.pairwise(sorted(self.holds, key=lambda hold: hold.since)):
            if new.token <= old.token:
                found.append(f"{new.name} got the token {new.token} after {old.token}")
            if old.until > new.since:
                if any(start <= new.since <= end for start, end in self._excuses):
                    self.excused += 1
                else:
                    found.append(
                        f"{old.name} and {new.name} both held for {old.until - new.since:.3f} s"
                    )
        return found

    def _hold(self, name, lock):
        claim, token = lock._turns.get().holding[1], lock.token
        if lock.held:
            self.holds.append(hold := Hold(name, token, claim, time.monotonic()))
            self.acquisitions += 1
            while (asked := time.monotonic()) and lock.held and not self._paused.is_set():
                hold.until = asked
                if asked > hold.since + 0.2 and not self.clinging and self.pinned != name:
                    break
                time.sleep(0.005)
