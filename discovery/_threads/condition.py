"""A condition that an exception from a signal handler cannot leave locked."""

import operator
import threading
from typing import TYPE_CHECKING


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
