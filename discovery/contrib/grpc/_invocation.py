"""One call of a method, through as many instances as it takes."""

import math
import time
from collections.abc import Callable
from typing import Any

import attrs
import grpc

from discovery import Closed, ConfigError, DiscoveryError

from .._calls import Call, Fault
from ._errors import ServiceUnavailable
from ._instances import Instances, fault_of
from ._replay import Replay

READY_PAUSE = 0.1  # between rounds of a call that waits for an instance
_Code = grpc.StatusCode


@attrs.frozen
class Method:
    kind: str
    """The name of the method of `grpc.Channel` that makes it, such as `unary_stream`."""
    path: str
    serialize: Callable[[Any], bytes] | None
    deserialize: Callable[[bytes], Any] | None
    extra: dict[str, Any]
    """What newer stubs pass besides."""
    idempotent: bool
    instances: Instances
    key: Callable[[str, Any, Any], str | bytes | None] | None


class Invocation:
    """`start` makes a try. After an error, `goes_on` says whether to call it again."""

    def __init__(
        self,
        method: Method,
        request: Any,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: grpc.CallCredentials | None = None,
        wait_for_ready: bool | None = None,
        compression: grpc.Compression | None = None,
    ) -> None:
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.pause = 0.0
        """Seconds to wait before the next `start`."""
        self.answered = False
        """Whether the application has been given anything from the current instance."""
        streaming = method.kind.startswith("stream")
        self._method = method
        self._replay = Replay(request, method.serialize) if streaming else None
        self._metadata = metadata = None if metadata is None else tuple(metadata)
        self._options = metadata, credentials, False, compression
        self._waits = bool(wait_for_ready)
        request = None if streaming else request
        self._key = method.key(method.path, request, metadata or ()) if method.key else None
        try:  # now, because the caller may change the request while a future is under way
            self._request = (
                method.serialize(request) if method.serialize and not streaming else request
            )
        except Exception as error:
            raise ServiceUnavailable("Exception serializing request!", _Code.INTERNAL) from error
        self._call: Call[grpc.Channel] | None = None

    def remaining(self) -> float | None:
        return None if self.deadline == math.inf else max(0.0, self.deadline - time.monotonic())

    def start(self, how: str, *, patient: bool = True) -> Any:
        """Call the plain channel's multi-callable: `how` is `__call__`, `with_call` or `future`.

        Only if `patient`, this waits for a watcher that has just started.
        """
        method, replay = self._method, self._replay
        if self._call is None:
            try:
                self._call = method.instances.call(self._key, self.remaining() if patient else 0)
            except ConfigError:
                raise
            except DiscoveryError as error:
                self._waits &= not isinstance(error, Closed)
                late = self._waits and self.remaining() == 0
                code = _Code.DEADLINE_EXCEEDED if late else _Code.UNAVAILABLE
                raise ServiceUnavailable(str(error), code) from error
        self._channel = method.instances.channel(self._call)
        make = getattr(self._channel, method.kind)
        plain = make(method.path, None, method.deserialize, **method.extra)
        request = replay.reader() if replay else self._request
        self._budget = self.remaining()
        return getattr(plain, how)(request, self._budget, *self._options)

    def goes_on(self, outcome: Any, *, may_retry: bool = True) -> bool:
        """Take in a try's error, or the finished call."""
        call, code, self.pause = self._call, outcome.code(), 0.0
        may_retry &= self.remaining() != 0 and not self.answered
        if call is None:
            fault = Fault.NOT_SENT
        elif code is _Code.UNAVAILABLE:
            fault = fault_of(outcome, call, self._channel)
            safe = may_retry and (fault is Fault.NOT_SENT or self._method.idempotent)
            may_retry = safe and (self._replay is None or self._replay.rewind())
            if may_retry and call.retry(fault, lambda: True):
                return True
            call.attempt.fail()
        else:
            late = code is _Code.DEADLINE_EXCEEDED and not self.answered
            if late and self._budget:  # with no time at all, it was not the instance's fault
                call.attempt.fail()
            elif not late and code is not _Code.CANCELLED:  # any other status is about the request
                call.attempt.succeed()
            fault = Fault.MAYBE_SENT
        self.finish()
        if self._waits and fault is Fault.NOT_SENT and code is _Code.UNAVAILABLE and may_retry:
            self.pause = min(READY_PAUSE, self.deadline - time.monotonic())
            return True
        return False

    def finish(self, *, succeeded: bool = False) -> None:
        call, self._call = self._call, None
        if call:
            if succeeded:
                call.attempt.succeed()
            call.finish()

    def run(self, how: str) -> Any:
        """Make the whole call on this thread."""
        try:
            while True:
                try:
                    result = self.start(how)
                except grpc.RpcError as error:
                    if not self.goes_on(error):
                        raise
                    if self.pause > 0:
                        time.sleep(self.pause)
                else:
                    self.finish(succeeded=True)
                    return result
        finally:
            self.finish()
