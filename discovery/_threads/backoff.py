"""How long to wait before trying again."""

import random

FIRST_DELAY = 0.05
MAX_DELAY = 30.0

# The application may seed the `random` module alike in every worker, and jitter must differ.
_random = random.SystemRandom()


def jitter(seconds: float, spread: float = 0.2) -> float:
    """Return `seconds`, reduced at random by up to the fraction `spread`."""
    return seconds * (1 - spread * _random.random())


class Backoff:
    """Jittered exponential delays that start over after `reset_after` seconds of health.

    One success is not enough: a server that accepts a watch and drops it at once must not be
    hammered.
    """

    def __init__(self, reset_after: float, longest: float = MAX_DELAY) -> None:
        self._longest = longest
        self._reset_after = reset_after
        self._ceiling = FIRST_DELAY
        self._healthy_since: float | None = None

    def succeeded(self, now: float) -> None:
        if self._healthy_since is None:
            self._healthy_since = now

    def failed(self, now: float) -> float:
        """Note a failure, and return the seconds to wait."""
        if self._healthy_since is not None and now - self._healthy_since >= self._reset_after:
            self._ceiling = FIRST_DELAY
        self._healthy_since = None
        delay = jitter(self._ceiling, spread=0.5)
        self._ceiling = min(self._ceiling * 2, self._longest)
        return delay
