"""Reporting how a request went."""

from .._model import Instance
from .._threads import now
from .traffic import Traffic


class Attempt:
    """One request to an instance, which is in flight until `succeed`, `fail` or `cancel`.

    As a context manager it ends with the block, and an exception is a failure.

    instance: the instance that the request went to.
    retry: whether it followed another attempt of the same call.
    ok: whether it succeeded. It is None until the end, and after `cancel`.
    error: the exception that was raised, or passed to `fail` or `cancel`.
    """

    def __init__(
        self, traffic: Traffic, address: str, instance: Instance, retry: bool, timed: bool
    ) -> None:
        self.instance = instance
        self.retry = retry
        self.ok: bool | None = None
        self.error: BaseException | None = None
        self._traffic: Traffic | None = traffic
        self._address = address
        self._began_at = now()
        self._is_waiting = timed
        self._delay: float | None = None
        self._ended_at: float | None = None
        traffic.begin(address, self._began_at, retry, timed)

    @property
    def seconds(self) -> float:
        """How many seconds the request took, or has taken so far."""
        return (now() if self._ended_at is None else self._ended_at) - self._began_at

    def answered(self) -> None:
        """Report that the response has begun. The time after this does not count as slowness."""
        if self._traffic and self._is_waiting:
            self._is_waiting, self._delay = False, (moment := now()) - self._began_at
            self._traffic.answered(self._address, self._delay, moment)

    def succeed(self) -> None:
        """End the attempt as a success."""
        self._end(True, None)

    def fail(self, error: BaseException | None = None, *, eject: bool = True) -> None:
        """End the attempt as a failure although nothing was raised, as for a status of 503.

        Pass `eject=False` if the request itself may be to blame, as for a 500. The failure then
        counts against the instance only if the instance has more such failures than its peers.
        """
        self._end(False, error, eject)

    def cancel(self, error: BaseException | None = None) -> None:
        """End the attempt as neither a success nor a failure of the instance."""
        self._end(None, error)

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        self._end(None if interrupted else error is None, error)

    def __repr__(self) -> str:
        outcome = f"ok={self.ok}, retry={self.retry}, seconds={self.seconds:.3f}"
        return f"<Attempt at {self.instance.address}: {outcome}, error={self.error!r}>"

    def _end(self, ok: bool | None, error: BaseException | None, eject: bool = True) -> None:
        traffic, self._traffic = self._traffic, None
        if traffic:
            self.ok, self.error, self._ended_at = ok, error, now()
            delay = self._ended_at - self._began_at if self._is_waiting else self._delay
            traffic.end(self._address, delay, self._is_waiting, self._ended_at, ok, eject)
