"""A stream that a tracer has turned into a generator, as OpenTelemetry does."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Generator
from typing import Any

import grpc

from ._errors import ServiceUnavailable


class GeneratedCall:
    """Gives a generator of responses the interface of a gRPC call, which ends when it does."""

    def __init__(self, responses: Generator[Any, Any, Any]) -> None:
        self._responses = responses
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def __next__(self) -> Any:
        if self._outcome.done() and (error := self.exception()):
            raise error
        try:
            return next(self._responses)
        except grpc.RpcError as error:
            self._end(error)
            raise
        except StopIteration:
            self._end(ServiceUnavailable("", grpc.StatusCode.OK))
            raise

    def __getattr__(self, name: str) -> Any:
        """`code`, `details` and the like wait for the end, as a real call's do."""
        return getattr(self._outcome.result(), name)

    def initial_metadata(self) -> tuple[()]:
        return ()

    def done(self) -> bool:
        return self._outcome.done()

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._outcome.add_done_callback(callback)

    def exception(self, timeout: float | None = None) -> Any:
        try:
            outcome = self._outcome.result(timeout)
        except concurrent.futures.TimeoutError:
            raise grpc.FutureTimeoutError from None
        return None if outcome.code() is grpc.StatusCode.OK else outcome

    def cancel(self) -> bool:
        with contextlib.suppress(ValueError):  # another thread is waiting in the generator
            self._responses.close()
        code = grpc.StatusCode.CANCELLED
        return self._end(ServiceUnavailable("Locally cancelled by application!", code))

    def _end(self, outcome: Any) -> bool:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._outcome.set_result(outcome)
            return True
        return False
