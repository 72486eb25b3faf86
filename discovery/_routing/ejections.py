"""Ejecting instances that keep failing."""

import math

import attrs

from .lanes import Lane
from .rules import Rules

MAX_GROWTH = 4  # so that, by default, an instance that has healed is back within 20 s
LATELY = 50  # an instance's last so many attempts


@attrs.define
class _History:
    in_a_row: int = 0
    successes: int = 0
    """Since its last failure."""
    ejected_for: float = 0.0
    until: float = -math.inf


class Ejections:
    """`eject_after` failures in a row eject an address for `eject_for` seconds.

    One more failure on its return ejects it for twice as long. That growth is forgiven at a
    success, once it has been back for as long as it was last ejected.
    """

    def __init__(self) -> None:
        self.histories: dict[str, _History] = {}
        """Of the instances that have failed lately."""

    def failed(self, address: str, rules: Rules, now: float) -> bool:
        """Say whether it has now failed often enough to be ejected."""
        history = self.histories.setdefault(address, _History())
        if now < history.until:  # a request that was already under way
            return False
        history.in_a_row, history.successes = history.in_a_row + 1, 0
        return history.in_a_row >= rules.eject_after

    def succeeded(self, address: str, now: float) -> None:
        if now >= (history := self.histories[address]).until:
            history.in_a_row, history.successes = 0, history.successes + 1
            if now >= history.until + history.ejected_for:
                history.ejected_for = 0.0
                if history.successes >= LATELY:
                    del self.histories[address]

    def is_shared(
        self, address: str, lanes: list[Lane], has_standby: bool, rules: Rules, now: float
    ) -> bool:
        """Whether ejecting it would only burden others that fail too."""
        others = []
        for each in (each for lane in lanes if lane.share for each in lane.members):
            if (history := self.histories.get(each)) is None:
                return False
            if each != address and now >= history.until:
                others.append(history)
        are_all_down = all(history.in_a_row >= rules.eject_after - 1 for history in others)
        return bool(others) and not (has_standby and are_all_down)

    def eject(self, address: str, rules: Rules, now: float) -> float:
        """Return for how many seconds."""
        history = self.histories[address]
        longer = 2 * history.ejected_for or rules.eject_for
        history.ejected_for = min(longer, MAX_GROWTH * rules.eject_for)
        history.until = now + history.ejected_for
        return history.ejected_for

    def ejected(self, now: float) -> dict[str, float]:
        """The addresses that are out, and when each returns."""
        return {a: history.until for a, history in self.histories.items() if now < history.until}
