"""Lets a forked child write to a stream that the library was writing to at the fork.

Python does not reset the lock of a buffered stream in a child. So if another thread is in the
middle of a log line as the process forks, the child hangs when it next writes or exits.

The fork cannot wait for that thread, because the stream may be stuck, and because Python ignores
what a signal handler raises in a fork hook. The child makes new locks instead. That also empties
its copies of the buffers, so it does so only if a write may have been under way.
"""

import contextlib
import io
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .process import at_fork

_writers: dict[object, int] = {}  # the thread of each block that is running


@contextlib.contextmanager
def may_write() -> Iterator[None]:
    """Mark a call to the application's code, which may log or print."""
    token = object()
    try:
        _writers[token] = threading.get_ident()
        yield
    finally:
        _writers.pop(token, None)


def _streams() -> Iterator[Any]:
    yield from (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            writer = getattr(handler, "target", handler)  # a MemoryHandler writes through another
            yield getattr(writer, "stream", None)


def _unlock(stream: Any) -> None:
    with contextlib.suppress(AttributeError, ValueError):  # it has no buffer, or a detached one
        buffer = stream.buffer
        if type(buffer) in (io.BufferedWriter, io.BufferedRandom) and not buffer.closed:
            buffer.__init__(buffer.raw)


def _after_fork() -> None:
    others = set(_writers.values()) - {threading.get_ident()}
    _writers.clear()
    if others:
        for stream in _streams():
            _unlock(stream)


at_fork(after_in_child=_after_fork)
