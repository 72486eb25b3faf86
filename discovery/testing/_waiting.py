"""Waiting on conditions instead of sleeping, and recording what listeners hear."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from discovery import Change, State, Watcher

T = TypeVar("T")
Step = tuple[dict[str, Any], ...]  # added, updated and removed

TTL = 3.0
PATIENCE = 30.0  # seconds to wait for what has no promised time limit, such as an election


def eventually(condition: Callable[[], T | None], within: float = PATIENCE) -> T:
    """Poll the condition and return its first true result. Fail after `within` seconds."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        if result := condition():
            return result
        assert waited < within, f"not true within {within:g} s"
        time.sleep(min(0.01 + waited / 20, 0.05, within - waited))


def throughout(seconds: float, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"false with {deadline - time.monotonic():.2f} s to go"
        time.sleep(0.01)


def becomes(subject: Any, state: object, within: float = PATIENCE) -> None:
    """Wait until a watcher, a session or a registration has this state."""
    try:
        eventually(lambda: subject.status.state is state, within)
    except AssertionError:
        raise AssertionError(f"not {state} within {within:g} s: {subject.status}") from None


def reaches(
    watcher: Watcher[Any], expected: dict[str, Any] | set[str], within: float = PATIENCE
) -> None:
    """Wait until the watcher is LIVE with these contents: a dict, or a set of ids."""

    def held() -> object:
        snapshot = watcher.snapshot()
        return {i.id for i in snapshot.values()} if isinstance(expected, set) else dict(snapshot)

    try:
        eventually(lambda: watcher.status.state is State.LIVE and held() == expected, within)
    except AssertionError:
        assert held() == expected, watcher.status
        raise AssertionError(f"not LIVE within {within:g} s: {watcher.status}") from None


class Recorder:
    """Records a watcher's changes and states. Creating one waits for the first of each."""

    def __init__(self, watcher: Watcher[Any]) -> None:
        self.changes: list[Change[Any]] = []
        self.states: list[State] = []
        watcher.wait_ready(PATIENCE)
        watcher.subscribe(self.changes.append)
        watcher.subscribe_state(lambda status: self.states.append(status.state))
        eventually(lambda: self.changes and self.states)

    @property
    def steps(self) -> list[Step]:
        """Every change after the first."""
        return [(dict(c.added), dict(c.updated), dict(c.removed)) for c in self.changes[1:]]

    def heard(self, expected: list[Step]) -> None:
        eventually(lambda: len(self.steps) >= len(expected))
        assert self.steps == expected


@contextlib.contextmanager
def repeating(
    work: Callable[[int], T], pause: float = 0.001, limit: float = 90.0
) -> Iterator[list[T]]:
    """Call `work(n)` on a thread until the block ends. Its first error fails the test."""
    done, deadline = threading.Event(), time.monotonic() + limit
    errors: list[BaseException] = []
    results: list[T] = []

    def run() -> None:
        try:
            while not done.wait(pause) and time.monotonic() < deadline:
                results.append(work(len(results)))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="background")
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()
        if errors:
            raise errors[0]
    assert results
