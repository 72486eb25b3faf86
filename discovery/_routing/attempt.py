"""Reporting how a request went."""

from .traffic import Traffic


class Attempt:
    """One request to an instance, which is in flight until the first of its methods ends it.

    As a context manager it ends with the block, and an exception is a failure.
    """

    def __init__(self, traffic: Traffic, address: str, retry: bool = False) -> None:
        self._traffic: Traffic | None = traffic
        self._address = address
        traffic.begin(address, retry=retry)

    def succeed(self) -> None:
        """End it as a success."""
        self._end(failed=False)

    def fail(self) -> None:
        """End it as a failure although nothing was raised, as for a status of 503."""
        self._end(failed=True)

    def cancel(self) -> None:
        """End it with an outcome that says nothing about the instance."""
        self._end(failed=None)

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, exc_type: object, error: object, traceback: object) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        self._end(failed=None if interrupted else error is not None)

    def _end(self, *, failed: bool | None) -> None:
        traffic, self._traffic = self._traffic, None
        if traffic:
            traffic.end(self._address, failed=failed)
