"""Keeps forks apart from the calls that the library makes to the application's code.

A thread that writes to a stream holds that stream's lock, which Python does not reset in a forked
child. A child that was forked in the middle of a log line would hang when it next wrote or exited.

Each side announces itself and then looks for the other, so no lock is needed. Announcements expire,
because a listener may block for ever, or wait for the very thread that forks.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from .clock import now
from .process import at_fork, patched_gevent

MAX_WAIT = 1.0
POLL = 0.001

# By thread, the time until which others wait for its call or its fork.
_calls: dict[int, float] = {}
_forks: dict[int, float] = {}


@contextlib.contextmanager
def fork_guard() -> Iterator[None]:
    """Make other threads' forks wait until the block ends, or has run for `MAX_WAIT` seconds."""
    thread = threading.get_ident()
    is_outermost = thread not in _calls
    try:
        _calls[thread] = now() + MAX_WAIT
        while is_outermost and _forks and _has_another(_forks):
            _calls.pop(thread, None)
            time.sleep(POLL)
            _calls[thread] = now() + MAX_WAIT
        yield
    finally:
        if is_outermost:
            _calls.pop(thread, None)


def _has_another(announced: dict[int, float]) -> bool:
    own = threading.get_ident()
    return any(thread != own and now() < until for thread, until in announced.copy().items())


def _before_fork() -> None:
    if patched_gevent():  # greenlets live on in the child, and release their locks there
        return
    deadline = now() + MAX_WAIT
    _forks[threading.get_ident()] = deadline + MAX_WAIT  # the fork itself takes time too
    while _has_another(_calls) and now() < deadline:
        time.sleep(POLL)


def _after_fork_in_parent() -> None:
    _forks.pop(threading.get_ident(), None)


def _after_fork_in_child() -> None:
    _calls.clear()
    _forks.clear()


at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
