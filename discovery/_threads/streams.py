"""Lets a forked child write to a stream that another thread was writing to at the fork.

Python does not reset the lock of a buffered stream in a child. So if a background thread is in the
middle of a log line as the process forks, the child hangs when it next writes or exits.
"""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from typing import Any

from .process import at_fork


def _streams() -> Iterator[Any]:
    yield from (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            yield from (getattr(handler, "stream", None) for handler in logger.handlers)


def _flush_stdout() -> None:
    """The child empties its buffers, and stdout's is the only one that keeps whole lines back."""
    with contextlib.suppress(Exception):  # it may be missing, closed or broken
        sys.stdout.flush()


def _unlock_streams() -> None:
    for stream in _streams():
        with contextlib.suppress(Exception):  # an application can put any object there
            if type(buffer := stream.buffer) is io.BufferedWriter and not buffer.closed:
                io.BufferedWriter.__init__(buffer, buffer.raw)  # makes a new lock and a new buffer


at_fork(before=_flush_stdout, after_in_child=_unlock_streams)
