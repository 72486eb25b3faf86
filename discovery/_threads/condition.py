"""A condition that an exception from a signal handler cannot leave locked."""

import operator
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from .clock import now

LONGEST_WAIT = 3600.0  # the system cannot wait for an infinite time


class Condition(threading.Condition):
    """A condition whose `with` statement calls its re-entrant lock directly.

    `threading.Condition` runs Python code on the way. Ctrl-C can strike there, just after the lock
    was taken or just before its release, and every other thread would then wait for ever.
    """

    if not TYPE_CHECKING:
        __enter__ = property(operator.attrgetter("_mutex.__enter__"))
        __exit__ = property(operator.attrgetter("_mutex.__exit__"))

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        super().__init__(self._mutex)

    def wait_until(self, predicate: Callable[[], object], deadline: float) -> bool:
        """Block until `predicate` is true, or return False at the deadline."""
        with self:
            while not predicate():
                if (left := deadline - now()) <= 0:
                    return False
                self.wait(min(left, LONGEST_WAIT))
            return True
