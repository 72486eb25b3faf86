"""What the registry held and when, known only from the writes that were sent and answered."""

import math
import time

import grpc

from discovery import Unavailable

# How an operator's call fails
REFUSAL = (AssertionError, StopIteration, OSError, grpc.RpcError, Unavailable)
LATE_WRITE = 15.0  # how long after its error a write is taken to be able to land


def state(number):
    """Each write is a transaction that sets the whole prefix, so its number names the state."""
    slots = {f"k/{slot}": b"%d" % number if (number + slot) % 3 else None for slot in range(5)}
    return {"k/number": b"%d" % number, **slots}


def contents(number):
    return {key: value for key, value in state(number).items() if value is not None}


class History:
    def __init__(self):
        self._writes = []  # [number, sent at, settled at, answered]
        self._latest = {}  # by number. A search would starve the clients late in a long campaign.

    def sending(self, number):
        self._writes.append([number, time.monotonic(), math.inf, False])
        self._latest[number] = len(self._writes) - 1

    def settled(self, *, answered):
        self._writes[-1][2:] = time.monotonic() + LATE_WRITE * (not answered), answered

    def certainly_gone_at(self, number):
        """When a later write was known to have replaced this state. None if it never existed."""
        writes, latest = self._writes, self._latest.get(number)
        if latest is None:
            return None
        later = (w for w in writes[latest + 1 :] if w[3] and w[1] >= writes[latest][2])
        return next((write[2] for write in later), math.inf)


class Judge:
    """Holds one watcher to the promise. `complaints` is what it did wrong."""

    def __init__(self, name, watcher, history, ttl):
        self.watcher, self.complaints, self.live_samples, self.changes = watcher, [], 0, 0
        self._name, self._history, self._ttl, self._copy = name, history, ttl, {}
        watcher.subscribe(self._replay)

    def sample(self):
        asked = time.monotonic()
        status = self.watcher.status
        if status.state.value != "starting":
            # The snapshot is read after the status, so it is at least as new.
            number = int(self.watcher.snapshot().get("k/number", -1))
            gone_at = self._history.certainly_gone_at(number)
            if gone_at is not None and asked - gone_at > status.age:
                self._complain(
                    f"an age of {status.age:.2f} s, {asked - gone_at:.2f} s after a write"
                )
        if status.state.value == "stale" and status.last_error is None:
            self._complain("STALE without a reason")
        if status.state.value == "live":
            self.live_samples += 1
            number = int(self.watcher.snapshot().get("k/number", -1))
            gone_at = self._history.certainly_gone_at(number)
            if gone_at is not None and asked - gone_at > self._ttl:
                self._complain(
                    f"LIVE with state {number}, {asked - gone_at:.2f} s after it was gone"
                )

    def _replay(self, change):
        self.changes += 1
        fits = change.updated.keys() | change.removed.keys() <= self._copy.keys()
        fits &= not change.added.keys() & self._copy.keys()
        merged = {**self._copy, **change.added, **change.updated}
        self._copy = {key: value for key, value in merged.items() if key not in change.removed}
        if not fits or self._copy != dict(change.snapshot):
            self._complain(f"its changes do not replay into {dict(change.snapshot)}")
        number = int(change.snapshot.get("k/number", -1))
        was_written = self._history.certainly_gone_at(number) is not None
        if not was_written or dict(change.snapshot) != contents(number):
            self._complain(f"the registry never held {dict(change.snapshot)}")

    def _complain(self, text):
        self.complaints.append(f"{self._name}: {text}")
