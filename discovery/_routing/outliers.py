"""Ejecting instances that keep failing."""

import math
from collections.abc import Container

import attrs

MAX_GROWTH = 64


@attrs.define
class _History:
    failures: int = 0
    ejected_for: float = 0.0
    until: float = -math.inf


class Outliers:
    """`after` failures in a row eject an address for `duration` seconds.

    One more failure on its return ejects it for twice as long. Its history is dropped at a success,
    once it has been back for as long as it was last ejected.
    """

    def __init__(self, after: int, duration: float) -> None:
        self._after = after
        self._duration = duration
        self._histories: dict[str, _History] = {}

    def failed(self, address: str, now: float) -> float:
        """Return the seconds for which this ejects it, or 0."""
        history = self._histories.setdefault(address, _History())
        if now < history.until:  # a request that was already under way
            return 0.0
        history.failures += 1
        if history.failures < self._after:
            return 0.0
        history.ejected_for = min(
            2 * history.ejected_for or self._duration, MAX_GROWTH * self._duration
        )
        history.until = now + history.ejected_for
        return history.ejected_for

    def succeeded(self, address: str, now: float) -> None:
        history = self._histories.get(address)
        if history and now >= history.until + history.ejected_for:
            del self._histories[address]
        elif history and now >= history.until:
            history.failures = 0

    def ejected(self, now: float) -> dict[str, float]:
        """The addresses that are out, and when each returns."""
        return {a: history.until for a, history in self._histories.items() if now < history.until}

    def keep_only(self, addresses: Container[str]) -> None:
        self._histories = {a: history for a, history in self._histories.items() if a in addresses}
