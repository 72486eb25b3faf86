"""Keeping instances that fail out of the way."""

import math
from collections.abc import Container

import attrs

MAX_GROWTH = 64


@attrs.define
class _Conduct:
    failures: int = 0
    sentence: float = 0.0
    until: float = -math.inf


class Outliers:
    """`after` failures in a row eject an address for `duration` seconds.

    One more failure on its return ejects it for twice as long. It is forgiven once it has been
    back, and succeeding, for as long as it was last away.
    """

    def __init__(self, after: int, duration: float) -> None:
        self._after = after
        self._duration = duration
        self._conduct: dict[str, _Conduct] = {}

    def failed(self, address: str, now: float) -> float:
        """Return the seconds for which this ejects it, or 0."""
        conduct = self._conduct.setdefault(address, _Conduct())
        if now < conduct.until:  # a request that was already under way
            return 0.0
        conduct.failures += 1
        if conduct.failures < self._after:
            return 0.0
        conduct.sentence = min(2 * conduct.sentence or self._duration, MAX_GROWTH * self._duration)
        conduct.until = now + conduct.sentence
        return conduct.sentence

    def succeeded(self, address: str, now: float) -> None:
        conduct = self._conduct.get(address)
        if conduct and now >= conduct.until + conduct.sentence:
            del self._conduct[address]
        elif conduct and now >= conduct.until:
            conduct.failures = 0

    def ejected(self, now: float) -> dict[str, float]:
        """The addresses that are out, and when each returns."""
        return {address: c.until for address, c in self._conduct.items() if now < c.until}

    def keep_only(self, addresses: Container[str]) -> None:
        self._conduct = {a: conduct for a, conduct in self._conduct.items() if a in addresses}
