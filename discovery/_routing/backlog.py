"""Keeping attempts from piling up at an instance that does not answer.

Such an instance gives no outcome to learn from. It shows only in having more than its share of the
attempts that wait. It is then *stalled*, and passed over until one of those ends.
"""

import attrs

MARGIN = 1.5  # attempts over its share. Two stall it if none waits elsewhere.
HUNG_AFTER = 2.0  # seconds, and several times as long as the slowest answer lately
PROBE_AFTER = 20.0


@attrs.define
class _Queue:
    waiting: int = 0
    excused: int = 0
    """So many of those have been overtaken by a probe, and so are long calls or lost ones."""
    stalled_at: float | None = None


class Backlog:
    def __init__(self) -> None:
        self.queues: dict[str, _Queue] = {}
        """Of the instances at which any attempt waits."""
        self.total = 0
        self._longest = 0.0

    def began(self, address: str) -> None:
        if (queue := self.queues.get(address)) is None:
            queue = self.queues[address] = _Queue()
        queue.waiting += 1
        self.total += 1

    def ended(self, address: str, began_at: float, now: float, is_answered: bool) -> None:
        queue = self.queues[address]
        queue.waiting -= 1
        self.total -= 1
        was_probe = queue.stalled_at is not None and began_at >= queue.stalled_at + PROBE_AFTER
        if is_answered and queue.stalled_at is None:
            self._longest = max(now - began_at, 0.999 * self._longest)
        if not queue.waiting:
            del self.queues[address]
        else:
            is_excused = was_probe and is_answered and queue.waiting <= 2
            queue.excused = queue.waiting if is_excused else min(queue.excused, queue.waiting)
            queue.stalled_at = None

    def admits(self, address: str, share: float, now: float) -> bool:
        """`share` is the part of all requests that it should get."""
        if (queue := self.queues.get(address)) is None:
            return True
        expected = share * self.total
        excess = queue.waiting - queue.excused - expected
        leeway = max(MARGIN, min(expected, self.total - expected) / 2)
        if queue.stalled_at is None and excess >= leeway:
            queue.stalled_at = now
        if queue.stalled_at is None:
            return True
        return queue.waiting <= 2 and now >= queue.stalled_at + PROBE_AFTER  # once, as a probe

    def stalled_with(self, address: str) -> int:
        """How many attempts wait at it, if it is stalled."""
        queue = self.queues.get(address)
        return queue.waiting if queue and queue.stalled_at is not None else 0

    def is_hung(self, address: str, now: float) -> bool:
        """Whether it has been stalled for longer than a slow page explains."""
        queue = self.queues.get(address)
        if queue is None or queue.stalled_at is None:
            return False
        return now - queue.stalled_at >= max(HUNG_AFTER, 4 * self._longest)
