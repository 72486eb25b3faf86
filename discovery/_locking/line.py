"""The threads of one client that want the same lock."""

from .._threads import Condition


class Line:
    """A queue of threads. Only the first asks the registry, so many waiters cost as much as one."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._places: dict[object, None] = {}

    def wait(self, place: object, deadline: float) -> None:
        """Join the line, and block until `place` is first in it, or until the deadline."""
        with self._changed:
            self._places[place] = None
            self._changed.wait_until(lambda: next(iter(self._places)) is place, deadline)

    def leave(self, place: object) -> None:
        with self._changed:
            if place in self._places:
                del self._places[place]
                self._changed.notify_all()
