"""Ejecting instances that keep failing."""

import math

import attrs

from .lanes import Lane
from .rules import Rules

MAX_GROWTH = 4  # so that, by default, an instance that has healed is back within 20 s
LATELY = 50  # successes in a row, after which an instance's failures are forgotten


@attrs.define
class _History:
    in_a_row: int = 0
    successes: int = 0
    """The number of successes since the last failure."""
    ejected_for: float = 0.0
    until: float = -math.inf


class Ejections:
    """`eject_after` failures in a row eject an address for `eject_for` seconds.

    One more failure on its return ejects it for twice as long. A success resets that growth, once
    the address has been back for as long as it was last ejected.
    """

    def __init__(self) -> None:
        self.histories: dict[str, _History] = {}
        """The history of each instance that has failed lately."""

    def failed(self, address: str, rules: Rules, now: float) -> bool:
        """Count a failure, and return whether the instance has failed enough to be ejected."""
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
        """Whether the others fail too, so that ejecting this instance would only burden them."""
        others = []
        for each in (each for lane in lanes if lane.share for each in lane.members):
            if (history := self.histories.get(each)) is None:
                return False
            if each != address and now >= history.until:
                others.append(history)
        are_all_down = all(history.in_a_row >= rules.eject_after - 1 for history in others)
        return bool(others) and not (has_standby and are_all_down)

    def eject(self, address: str, rules: Rules, now: float) -> float:
        """Eject the instance, and return for how many seconds."""
        history = self.histories[address]
        longer = 2 * history.ejected_for or rules.eject_for
        history.ejected_for = min(longer, MAX_GROWTH * rules.eject_for)
        history.until = now + history.ejected_for
        return history.ejected_for

    def ejected(self, now: float) -> dict[str, float]:
        """Return the ejected addresses, each with the time at which its ejection ends."""
        return {a: history.until for a, history in self.histories.items() if now < history.until}
