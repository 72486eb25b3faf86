"""The error of a call that has ended before any instance was tried."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

import grpc

from discovery import DiscoveryError


class ServiceUnavailable(grpc.RpcError, grpc.Call, grpc.Future, DiscoveryError):  # type: ignore[type-arg,misc,unused-ignore]
    """There was no instance to send the call to. `__cause__` says why.

    Like gRPC's own errors it is also the finished call, which interceptors rely on.
    """

    __module__ = "discovery.contrib.grpc"

    def __init__(self, details: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(details)
        self._code = code

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return str(self)

    def debug_error_string(self) -> str:
        return str(self)

    def initial_metadata(self) -> tuple[()]:
        return ()

    def trailing_metadata(self) -> tuple[()]:
        return ()

    def time_remaining(self) -> Any:
        return None

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return False

    def is_active(self) -> bool:
        return False

    def cancel(self) -> bool:  # type: ignore[override,unused-ignore]
        return False

    def cancelled(self) -> bool:
        return False

    def running(self) -> bool:
        return False

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    def exception(self, timeout: float | None = None) -> Exception:
        return self

    def traceback(self, timeout: float | None = None) -> TracebackType | None:
        return self.__traceback__

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        fn(self)

    def __next__(self) -> NoReturn:
        raise self
