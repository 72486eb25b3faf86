"""State that a forked child must not share with its parent."""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MADV_WIPEONFORK = 18


def _wiped_on_fork() -> "memoryview | None":
    """An integer that the kernel sets to 0 in a child, however that was forked. Linux 4.14 on."""
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            page.madvise(_MADV_WIPEONFORK)
            try:
                page.madvise(-1)  # an emulator that accepts this too only pretends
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


class PerProcess(Generic[T]):
    """One value for each process, made on first use from the value inherited, if any.

    The process is told by its pid, because uWSGI forks without running Python's hooks. No lock
    is involved, because a child may inherit one that is held. `make` must therefore be free of
    side effects: if two threads race, one result is thrown away.
    """

    def __init__(self, make: Callable[[T | None], T]) -> None:
        self._make = make
        # Inherited values stay referenced: their finalisers could disturb the parent's sockets.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = current_pid()
        try:
            return self._values[pid]
        except KeyError:
            inherited = list(self._values.values())
            return self._values.setdefault(pid, self._make(inherited[-1] if inherited else None))
