"""Telling an outage of the registry from a relay that alone cannot reach it."""

import math

from .._config import Settings
from .._connection import Failover
from .._model import DiscoveryError, Unavailable
from .._threads import Backoff, CallbackPool, now
from .protocol import Unwelcome


class Doubt:
    """Pings the registry directly, with backoff, while a worker has only seen its relay fail.

    The relay may be from an earlier deploy, with another network or other certificate authorities.
    A relay that has once worked is trusted, so an outage costs a running host no more connections.
    """

    def __init__(self, settings: Settings, failover: Failover, pool: CallbackPool) -> None:
        self._grace = settings.period + settings.timeout  # time for the relay to reconnect
        self._failover = failover
        self._pool = pool
        self._backoff = Backoff(reset_after=math.inf, longest=10 * settings.ttl)
        self._is_trusted = False
        self._try_at = -math.inf
        self._successes = 0  # in a row

    def consider(self, error: DiscoveryError | None, *, is_answered: bool) -> None:
        """Take in how the relay's heartbeat is doing. Raise `Unwelcome` to leave the relay."""
        self._is_trusted |= is_answered and not isinstance(error, Unavailable)
        if self._is_trusted or not isinstance(error, Unavailable):
            return
        if self._successes == 2:
            raise Unwelcome(f"this process reaches the registry, but the relay does not: {error}")
        if now() >= self._try_at:
            self._try_at = math.inf
            self._pool.submit(self._try)

    def _try(self) -> None:
        try:
            self._failover.ask(lambda connection: connection.ping())
        except Exception:
            self._successes, pause = 0, self._backoff.failed(now())
        else:
            self._successes, pause = self._successes + 1, self._grace
        self._try_at = now() + pause
