"""State that a forked child must not share with its parent."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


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
        pid = os.getpid()
        try:
            return self._values[pid]
        except KeyError:
            inherited = list(self._values.values())
            return self._values.setdefault(pid, self._make(inherited[-1] if inherited else None))
