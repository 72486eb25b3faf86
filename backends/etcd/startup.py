"""Starting gRPC only when it can start.

gRPC starts with a process's first channel, and shuts down with its last. If it finds no descriptor
or thread to start with, it aborts the whole process.
"""

import contextlib
import os
import threading
import weakref

from discovery.backend import Unavailable
from discovery.toolkit import PerProcess

DESCRIPTORS = 8
THREADS = min(max(os.cpu_count() or 1, 4), 16) + 3  # its pool, and a few for timers

_channels: "PerProcess[weakref.WeakSet[object]]" = PerProcess(lambda parent: weakref.WeakSet())


def opening(channel: object) -> None:
    """Call this before a channel is made. Raises `Unavailable` if gRPC could not start."""
    if not _channels.get():
        try:
            _borrow_what_grpc_needs()
        except (OSError, RuntimeError, MemoryError) as error:
            raise Unavailable(
                f"gRPC needs {DESCRIPTORS} descriptors and {THREADS} threads to start ({error})."
                " Check this process's limits."
            ) from None
    _channels.get().add(channel)


def closing(channel: object) -> None:
    _channels.get().discard(channel)


def _borrow_what_grpc_needs() -> None:
    done = threading.Event()
    with contextlib.ExitStack() as stack:
        for _ in range(DESCRIPTORS):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        try:
            for _ in range(THREADS):
                thread = threading.Thread(target=done.wait, name="discovery-trial", daemon=True)
                thread.start()
                stack.callback(thread.join)
        finally:
            done.set()
