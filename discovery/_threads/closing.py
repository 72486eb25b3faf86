"""Closing from a signal handler, which may have interrupted any step of the library's work."""

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import ParamSpec

from .._model import Unavailable
from .clock import now
from .process import PerProcess, patched_gevent
from .thread import is_own_thread, start_thread

P = ParamSpec("P")

MAX_WAIT = 0.95  # seconds, since a close is promised to take less than one

_closers: "PerProcess[weakref.WeakSet[threading.Thread]]" = PerProcess(
    lambda parent: weakref.WeakSet()
)


def closes_aside(close: Callable[P, None]) -> Callable[P, None]:
    """Decorate a `close` method to run on its own thread, and wait less than a second for it.

    The code that a signal handler has interrupted may hold a mutex that the close needs. The close
    then finishes after the handler has returned, and the process waits for it at exit.
    """

    @functools.wraps(close)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        work, gevent = functools.partial(close, *args, **kwargs), patched_gevent()
        if sys.is_finalizing() or is_own_thread("close" if gevent else ""):
            work()
        elif gevent and gevent.getcurrent() is gevent.get_hub():  # the hub must never block
            gevent.spawn(wrapper, *args, **kwargs)
        else:
            # Under gevent a handler may be running on the very thread that the close waits for.
            _run_aside(work, 0.0 if is_own_thread() else MAX_WAIT)

    return wrapper


def _run_aside(work: Callable[[], None], seconds: float) -> None:
    try:
        thread = start_thread("close", work)
    except Unavailable:
        work()
    else:
        _closers.get().add(thread)
        thread.join(seconds)


@atexit.register
def _await_closers() -> None:
    if gevent := patched_gevent():
        gevent.sleep(0.001)  # a close that was spawned has yet to begin
    deadline = now() + MAX_WAIT
    for thread in _closers.get().copy():
        thread.join(max(0.0, deadline - now()))
