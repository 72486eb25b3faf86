"""The instances that have left a service lately, for `keep_last=`."""

from collections.abc import Callable

from .._model import Change, Instance, Snapshot
from .eligible import with_ports
from .outage import Outage


class Departures:
    """Remembers removed instances. The watch's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self.keep_for = 0.0
        """The longest `keep_last` that a balancer has had. While it is 0, nothing is remembered."""
        self._left: dict[str, tuple[float, Instance]] = {}

    def note(self, change: Change[Instance], now: float) -> None:
        if any(not each.draining for each in change.added.values()):
            self._left = {}  # providers can reach the registry, so those that left are really gone
        if self.keep_for:
            left = self._left | {with_ports(each): (now, each) for each in change.removed.values()}
            for listed in (*change.added.values(), *change.updated.values()):
                left.pop(with_ports(listed), None)
            self._left = left

    def forget(self, before: float) -> None:
        """Forget the instances that left more than `keep_for` seconds before the time `before`."""
        if self._left:
            since = before - self.keep_for
            self._left = {key: each for key, each in self._left.items() if each[0] >= since}

    def last(self, allows: Callable[[Instance], bool], within: float, keep: float) -> Outage | None:
        """Return the instances that `keep_last` may keep for `keep` seconds, if there are any.

        They are the last allowed one to leave, and any that left up to `within` seconds before it.
        """
        allowed = {key: each for key, each in self._left.items() if allows(each[1])}
        if not allowed:
            return None
        emptied_at = max(at for at, _ in allowed.values())
        kept = {key: each for key, (at, each) in allowed.items() if at >= emptied_at - within}
        return Outage(Snapshot(kept, 0), emptied_at, forget_at=emptied_at + keep, is_kept=True)
