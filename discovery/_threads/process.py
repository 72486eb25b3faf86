"""Fork detection, and state that a forked child must not share with its parent.

A process is recognised by its pid and not by a fork hook, because uWSGI forks without running
Python's hooks. Nothing here takes a lock, because a child may inherit a lock that is held.
"""

import contextlib
import functools
import logging
import mmap
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MADV_WIPEONFORK = 18
_UWSGI_OPTION = "py-call-uwsgi-fork-hooks"


def _wiped_on_fork() -> "memoryview | None":
    """Return an integer that the kernel zeroes in a forked child, or None. It needs Linux 4.14."""
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            page.madvise(_MADV_WIPEONFORK)
            try:
                page.madvise(-1)  # some emulators accept any advice, even this, and ignore it
            except OSError:
                return memoryview(page).cast("i")
    return None


_page = _wiped_on_fork()

KNOWN_PID = _page or (0,)
"""`KNOWN_PID[0]` is this process's id, or 0. It spares `select()` a system call."""


def current_pid() -> int:
    pid = KNOWN_PID[0]
    if not pid:
        pid = os.getpid()
        if _page:
            _page[0] = pid
    return pid


class Process:
    """Remembers the process that made it. Keep one beside a socket or thread to detect a fork.

    After a real fork only the forking thread exists in the child. Under gevent, though, every
    "thread" is a greenlet that keeps running in the child, and would use its parent's sockets.
    """

    def __init__(self) -> None:
        self.pid = current_pid()

    @property
    def inherited(self) -> bool:
        """Whether the caller is in a forked child of the process that made this object."""
        return current_pid() != self.pid

    def park_if_inherited(self) -> None:
        """In a forked child, block the calling background thread for ever.

        The thread must not end there: `threading` has forgotten it, and would raise.
        """
        if current_pid() != self.pid:
            threading.Event().wait()


class PerProcess(Generic[T]):
    """One value for each process, made on first use by `make(the parent's value or None)`.

    `make` must be free of side effects: if two threads race, one result is thrown away.
    """

    def __init__(self, make: Callable[[T | None], T]) -> None:
        self._make = make
        # Inherited values stay referenced: their finalisers could disturb the parent's sockets.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        """Return this process's value, making it if there is none yet."""
        pid = current_pid()
        try:
            return self._values[pid]
        except KeyError:
            inherited = list(self._values.values())
            return self._values.setdefault(pid, self._make(inherited[-1] if inherited else None))

    def renew(self) -> T:
        """Replace this process's value by `make(None)`, and return the new value."""
        value = self._values[current_pid()] = self._make(None)
        return value


def patched_gevent() -> Any:
    """The module `gevent` if it has turned this process's threads into greenlets, or else None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork` if the platform has it. uWSGI does not run these hooks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


@functools.cache
def warn_if_uwsgi_may_hang() -> None:
    """Warn in uWSGI's master that workers may hang. No library code runs in time to prevent it."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi and uwsgi.worker_id() == 0 and _UWSGI_OPTION not in uwsgi.opt:
        logging.getLogger("discovery").warning(
            "a client is in use in uWSGI's master, whose workers can hang if it has any thread at"
            " work as it forks. Give uWSGI --%s or --lazy-apps.",
            _UWSGI_OPTION,
        )
