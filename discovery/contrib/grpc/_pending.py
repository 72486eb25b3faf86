"""A call that does not block: a future, or a stream of responses."""

import contextlib
import contextvars
import inspect
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from ._errors import ServiceUnavailable
from ._generated import GeneratedCall
from ._invocation import Invocation

log = logging.getLogger("discovery")

STATUS_LAG = 0.05
_Code = grpc.StatusCode


class _Tries:
    """The tries of one call. Each try is a "plain call", which grpcio makes to one instance.

    Whichever thread first sees that a plain call has ended starts the next.
    """

    def __init__(self, invocation: Invocation, how: str) -> None:
        self.invocation = invocation
        self.changed = threading.Condition()
        self.current: Any = None
        """The plain call that is under way, or None while the next try waits for a connection."""
        self.final: Any = None
        self.cancelled = False
        self._how = how
        self._context = contextvars.copy_context()  # so that retries keep the caller's tracing span
        self._callbacks: list[Callable[[], object]] = []

    def begin(self) -> None:
        try:
            with self.changed:
                self.current = plain = self._start(patient=True)
        except BaseException as error:
            self.invocation.finish(error)
            raise
        self._follow(plain)

    def settle(self, plain: Any) -> None:
        """Retry or finish after `plain` has ended. Calling this again for it does nothing."""
        with self.changed:
            if plain is not self.current or self.final is not None:
                return
            following = None
            if self.invocation.goes_on(plain, may_retry=not self.cancelled):
                self.current = following = self._restart()
            else:
                self.final = plain
            self.changed.notify_all()
        self._follow(following)
        self._run_callbacks()

    def cancel(self) -> bool:
        with self.changed:
            if self.final is not None or self.cancelled:
                return False
            if self.current is not None:
                # gRPC runs no callback from here. The last try may have failed just now.
                self.cancelled = self.current.cancel() or self.current.code() is _Code.UNAVAILABLE
            else:
                self.cancelled = True
            return self.cancelled

    def abandon(self) -> None:
        """Cancel a dropped call. This takes no lock, as the garbage collector may run under one."""
        if self.final is None:
            self.cancelled = True
            if (plain := self.current) is not None:
                plain.cancel()

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for the last try to end, and return its call. Raises `grpc.FutureTimeoutError`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self.final is None:
            plain = self.await_current(deadline)
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            with contextlib.suppress(grpc.FutureCancelledError):
                plain.exception(left)
            self.settle(plain)
        self.invocation.reports.flush()
        return self.final

    def await_current(self, deadline: float = math.inf) -> Any:
        with self.changed:
            timeout = None if deadline == math.inf else deadline - time.monotonic()
            if not self.changed.wait_for(lambda: self.current is not None, timeout):
                raise grpc.FutureTimeoutError
            return self.current

    def hand_over(self, plain: Any) -> bool:
        """Return whether `plain`'s answer may go to the application. If so, rule out any retry."""
        with self.changed:
            self.invocation.answered |= plain is self.current
            return plain is self.current

    def when_done(self, callback: Callable[[], object]) -> bool:
        with self.changed:
            if self.final is None:
                self._callbacks.append(callback)
            return self.final is None

    def _follow(self, plain: Any) -> None:
        if plain is not None:
            # A tracer's proxy would give the callback the call that it wraps.
            plain.add_done_callback(lambda _: self.settle(plain))
            if self.cancelled:
                plain.cancel()

    def _start(self, *, patient: bool) -> Any:
        """Start the next try and return its call, or schedule it for later and return None."""
        try:
            if pause := self.invocation.prepare(patient=patient):
                self.invocation.timers.get().after(pause, self._resume)
                return None
        except ServiceUnavailable as error:
            return error
        plain = self.invocation.start(self._how)
        return GeneratedCall(plain) if inspect.isgenerator(plain) else plain

    def _restart(self) -> Any:
        """Like `_start`, but return an error as the outcome, as no caller is there to catch it."""
        try:
            return self._context.copy().run(self._start, patient=False)
        except Exception as error:
            self.invocation.finish(error)
            failure = ServiceUnavailable(f"the call could not be sent: {error}", _Code.CANCELLED)
            failure.__cause__ = error
            return failure

    def _resume(self) -> None:
        with self.changed:
            if self.cancelled:
                self.invocation.finish()
                plain = ServiceUnavailable("Locally cancelled by application!", _Code.CANCELLED)
            elif (plain := self._restart()) is None:
                return
            self.current = plain
            self.changed.notify_all()
        self._follow(plain)

    def _run_callbacks(self) -> None:
        with self.changed:
            callbacks = self._callbacks if self.final is not None else []
            self._callbacks = [] if callbacks else self._callbacks
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("the callback %r of a gRPC call raised", callback)


class PendingCall(grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[type-arg,misc,unused-ignore]
    """A running call. Like gRPC's own, it is a `Call`, a `Future` and, for streams, an iterator."""

    def __init__(self, invocation: Invocation, how: str) -> None:
        self._reports = invocation.reports
        if self._reports.are_wanted:
            self._reports.are_held = True
            weakref.finalize(self, self._reports.release).atexit = False
        self._tries = tries = _Tries(invocation, how)
        tries.begin()
        # As with a plain channel, a call that nobody holds is cancelled.
        finalizer = weakref.finalize(self, tries.abandon)
        finalizer.atexit = False
        if not tries.when_done(finalizer.detach):  # or an error's traceback would keep it for ever
            finalizer.detach()

    def __iter__(self) -> "PendingCall":
        return self

    def __next__(self) -> Any:
        tries = self._tries
        while True:
            plain = tries.await_current()
            try:
                response = next(plain)
            except (grpc.RpcError, StopIteration):
                tries.settle(plain)
                self._reports.flush()
                if tries.final is plain:
                    raise
            else:
                if tries.hand_over(plain):
                    return response

    def next(self) -> Any:
        return next(self)

    def debug_error_string(self) -> Any:
        return self._tries.wait().debug_error_string()

    def initial_metadata(self) -> Any:
        tries = self._tries
        while True:
            plain = tries.await_current()
            metadata = plain.initial_metadata()
            if not metadata:  # a failing call gives empty metadata just before it ends
                with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
                    plain.exception(STATUS_LAG)
                    tries.settle(plain)
            if tries.hand_over(plain):
                return metadata

    def trailing_metadata(self) -> Any:
        return self._tries.wait().trailing_metadata()

    def code(self) -> Any:
        final = self._tries.wait()
        return _Code.CANCELLED if self._tries.cancelled else final.code()

    def details(self) -> Any:
        return self._tries.wait().details()

    def time_remaining(self) -> Any:
        return self._tries.invocation.remaining()

    def cancel(self) -> bool:  # type: ignore[override,unused-ignore]
        return self._tries.cancel()

    def cancelled(self) -> bool:
        return self._tries.cancelled

    def done(self) -> bool:
        tries = self._tries
        if (plain := tries.current) is not None and plain.done():
            tries.settle(plain)
        return tries.cancelled or tries.final is not None

    def running(self) -> bool:
        return not self.done()

    def is_active(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).result()

    def exception(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).exception()

    def traceback(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).traceback()

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return self._tries.when_done(callback)

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        def callback() -> None:
            self._reports.flush()
            fn(self)

        if not self._tries.when_done(callback):
            callback()

    def _outcome(self, timeout: float | None) -> Any:
        final = None if self._tries.cancelled else self._tries.wait(timeout)
        if self._tries.cancelled:
            raise grpc.FutureCancelledError
        return final
