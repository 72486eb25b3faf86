"""Keeping attempts from piling up at an instance that does not answer.

Such an instance gives no outcome to learn from. It shows only in having more than its share of the
attempts that wait. It is then *stalled*, and passed over until one of those ends.
"""

MARGIN = 1.5  # attempts over its share stall an instance: two do, if none waits elsewhere
HUNG_AFTER = 2.0  # seconds stalled, or four times the slowest recent answer if that is longer
PROBE_AFTER = 20.0  # seconds until a stalled instance is sent another attempt, as a probe
MAX_BEFORE_PROBE = 2  # with more attempts waiting, no further thread is risked on a probe


class Backlog:
    def __init__(self) -> None:
        self.waiting: dict[str, int] = {}
        self.total = 0
        self.stalled_at: dict[str, float] = {}
        self._excused: dict[str, int] = {}
        """Waiting attempts that a probe overtook. They are long or lost calls, not a backlog."""
        self._longest = 0.0

    def began(self, address: str) -> None:
        self.waiting[address] = self.waiting.get(address, 0) + 1
        self.total += 1

    def ended(self, address: str, delay: float, now: float, is_answered: bool) -> None:
        self.total -= 1
        if left := self.waiting.pop(address) - 1:
            self.waiting[address] = left
        if address in self.stalled_at:
            was_probe = now - delay >= self.stalled_at.pop(address) + PROBE_AFTER
            if was_probe and is_answered and left <= MAX_BEFORE_PROBE:
                self._excused[address] = left
        elif is_answered:
            self._longest = delay if delay > self._longest else 0.999 * self._longest
        if address in self._excused and (excused := min(self._excused.pop(address), left)):
            self._excused[address] = excused

    def admits(self, address: str, share: float, now: float) -> bool:
        """Whether the instance may take an attempt. `share` is its fair part of all requests."""
        waiting = self.waiting.get(address, 0)
        if address in self.stalled_at:
            return waiting <= MAX_BEFORE_PROBE and now >= self.stalled_at[address] + PROBE_AFTER
        expected = share * self.total
        leeway = max(MARGIN, min(expected, self.total - expected) / 2)
        if waiting - self._excused.get(address, 0) - expected >= leeway:
            self.stalled_at[address] = now
        return address not in self.stalled_at

    def is_hung(self, address: str, now: float) -> bool:
        """Whether the instance has been stalled for longer than a slow response explains."""
        return now - self.stalled_at[address] >= max(HUNG_AFTER, 4 * self._longest)
