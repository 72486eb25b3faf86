"""The threads of one client that want the same lock."""

from .._threads import Condition, now


class Line:
    """Only the first in line asks the registry, so that many waiters cost it no more than one."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._places: dict[object, None] = {}

    def wait(self, place: object, deadline: float) -> None:
        """Join it, and block until `place` is the first, or until the deadline."""
        with self._changed:
            self._places[place] = None
            while next(iter(self._places)) is not place and (left := deadline - now()) > 0:
                self._changed.wait(min(left, 3600))

    def leave(self, place: object) -> None:
        with self._changed:
            if place in self._places:
                del self._places[place]
                self._changed.notify_all()
