"""Waiting on conditions, and recording what listeners hear."""

import time

from discovery import State

TTL = 3.0
PATIENCE = 30.0  # for what has no promised time, such as an election


def eventually(condition, within=PATIENCE):
    deadline = time.monotonic() + within
    while True:
        late = time.monotonic() > deadline
        if result := condition():
            return result
        assert not late, f"not true within {within:g} s"
        time.sleep(0.01)


def throughout(seconds, condition):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"false with {deadline - time.monotonic():.2f} s to go"
        time.sleep(0.01)


def becomes(subject, state, within=PATIENCE):
    try:
        eventually(lambda: subject.status.state is state, within)
    except AssertionError:
        raise AssertionError(f"not {state} within {within:g} s: {subject.status}") from None


def reaches(watcher, expected, within=PATIENCE):
    """Wait until the watcher is LIVE with these contents: a dict, or a set of ids."""

    def held():
        snapshot = watcher.snapshot()
        return {i.id for i in snapshot.values()} if isinstance(expected, set) else dict(snapshot)

    try:
        eventually(lambda: watcher.status.state is State.LIVE and held() == expected, within)
    except AssertionError:
        assert held() == expected, watcher.status
        raise AssertionError(f"not LIVE within {within:g} s: {watcher.status}") from None


def crash(client):
    """As if its process were killed."""
    client._runtime.get().halt()


class Recorder:
    """Subscribes, and waits for the first change."""

    def __init__(self, watcher):
        self.changes, self.states = [], []
        watcher.wait_ready(PATIENCE)
        watcher.subscribe(self.changes.append)
        watcher.subscribe_state(lambda status: self.states.append(status.state))
        eventually(lambda: self.changes and self.states)

    @property
    def steps(self):
        """Every change after the first, as (added, updated, removed)."""
        return [(dict(c.added), dict(c.updated), dict(c.removed)) for c in self.changes[1:]]

    def heard(self, expected):
        eventually(lambda: len(self.steps) >= len(expected))
        assert self.steps == expected
