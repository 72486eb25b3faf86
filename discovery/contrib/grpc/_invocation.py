"""One call of a gRPC method, with its retries on other instances."""

import collections
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import attrs
import grpc

from discovery import Attempt, Closed, ConfigError, DiscoveryError

from .._calls import Call, Fault, Options
from ._errors import ServiceUnavailable
from ._instances import POLL, Instances
from ._replay import Replay
from ._subchannel import State, Subchannel

READY_PAUSE = 0.1  # seconds between checks by a call that has `wait_for_ready`
MAX_REPORTS = MAX_METHODS = 1000
DIAL_PATIENCE = 0.25  # seconds until the next instance is dialed too; less for a short timeout

_Code = grpc.StatusCode
_ERRORS = {_Code.UNKNOWN, _Code.INTERNAL, _Code.DATA_LOSS, _Code.RESOURCE_EXHAUSTED}
_NO_CONNECTION = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "errors resolving",
    "DNS resolution failed",
)
_OWN_CREDENTIALS = "Getting metadata from plugin failed"


@attrs.frozen
class Method:
    kind: str
    """The name of the method of `grpc.Channel` that makes it, such as `unary_stream`."""
    path: str
    serialize: Callable[[Any], bytes] | None
    deserialize: Callable[[bytes], Any] | None
    extra: dict[str, Any]
    """Further keyword arguments that newer stubs pass to that method of the channel."""
    idempotent: bool
    instances: Instances
    key: Callable[[str, Any, Any], str | bytes | None] | None


class Reports:
    """Passes attempts to `on_attempt`.

    A future's attempts end on gRPC's threads, so they are held until the application asks.
    """

    def __init__(self, options: Options) -> None:
        self.are_wanted = options.on_attempt is not None
        self.are_held = False
        self._report = options.report
        self._attempts: collections.deque[Attempt] = collections.deque(maxlen=MAX_REPORTS)

    def add(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        if not self.are_held:
            self.flush()

    def flush(self) -> None:
        with contextlib.suppress(IndexError):  # another thread has taken the last
            while self._attempts:
                self._report(self._attempts.popleft())

    def release(self) -> None:
        self.are_held = False
        self.flush()


class Invocation:
    """The state of one call across its tries.

    Call `prepare` until it returns 0, and then `start` to make a try. After an error, `goes_on`
    says whether to begin again with `prepare`.
    """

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
        self.reports = Reports(method.instances.options)
        self.timers = method.instances.timers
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
        self._patience = DIAL_PATIENCE if timeout is None else min(DIAL_PATIENCE, timeout / 4)
        self._call: Call[Subchannel] | None = None
        self._chosen: int | None = None
        self._polls = 0
        self._waits_after: str | None = None
        """The last error's text while a `wait_for_ready` call waits for an instance, or None."""
        self._round_at = -math.inf

    def remaining(self) -> float | None:
        return None if self.deadline == math.inf else max(0.0, self.deadline - time.monotonic())

    def prepare(self, *, patient: bool = True) -> float:
        """Find an instance. Return 0, or the seconds after which to call this again.

        If `patient` is set, this blocks until a watcher that has just started has its snapshot.
        """
        instances, moment = self._method.instances, time.monotonic()
        left = self.deadline - moment
        if self._waits_after is not None:
            if left <= 0:
                raise ServiceUnavailable(self._waits_after, _Code.DEADLINE_EXCEEDED)
            if moment < self._round_at or not instances.is_worth_trying():
                return min(READY_PAUSE - moment % READY_PAUSE, left)  # all such calls wake at once
            self._waits_after = None
        self._call = self._call or self._new_call(self.remaining() if patient else 0)
        self._chosen = instances.choose(self._call, self._patience)
        if self._chosen is not None or left <= 0:
            return 0.0
        self._polls += 1
        return min(0.0005 * self._polls, 0.02, left)

    def start(self, how: str) -> Any:
        """Call the plain channel's multi-callable: `how` is `__call__`, `with_call` or `future`."""
        method, replay, call = self._method, self._replay, self._call
        assert call
        call.begin(self._chosen or 0, timed=method.kind == "unary_unary")  # a stream may be quiet
        subchannel = self._subchannel = method.instances.subchannel(call)
        name = method.kind, method.path, method.deserialize
        if (plain := subchannel.callables.get(name)) is None:
            make = getattr(subchannel.channel, method.kind)
            plain = make(method.path, None, method.deserialize, **method.extra)
            if len(subchannel.callables) < MAX_METHODS:
                subchannel.callables[name] = plain
        request = replay.reader() if replay else self._request
        self._budget = self.remaining()
        return getattr(plain, how)(request, self._budget, *self._options)

    def goes_on(self, outcome: Any, *, may_retry: bool = True) -> bool:
        """Record a try's outcome, an error or a finished call. Return whether to try again."""
        call, code = self._call, outcome.code()
        may_retry &= self.remaining() != 0 and not self.answered
        fault = self._fault(outcome, call) if call else Fault.NOT_SENT
        is_safe = fault is Fault.NOT_SENT or (fault is Fault.UNABLE and self._method.idempotent)
        may_retry = may_retry and is_safe and (self._replay is None or self._replay.rewind())
        if call and fault and may_retry:
            if call.retry(fault, outcome, lambda: True):
                return True
        elif call and fault:
            call.fail(fault, outcome)
        elif call and code not in (_Code.CANCELLED, _Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED):
            call.succeed()  # any other status is about the request
        self.finish(outcome if isinstance(outcome, BaseException) else None)
        if self._waits and fault is Fault.NOT_SENT and code is _Code.UNAVAILABLE and may_retry:
            self._waits_after, self._round_at = outcome.details(), time.monotonic() + POLL
            return True
        return False

    def finish(self, error: BaseException | None = None) -> None:
        call, self._call = self._call, None
        if call:
            call.finish(error)

    def run(self, how: str) -> Any:
        """Make the whole call on this thread."""
        while True:
            try:
                while pause := self.prepare():
                    time.sleep(pause)
                result = self.start(how)
            except grpc.RpcError as error:
                if not self.goes_on(error):
                    raise
            except BaseException as error:
                self.finish(error)
                raise
            else:
                assert self._call
                self._call.succeed()
                self.finish()
                return result

    def _new_call(self, timeout: float | None) -> Call[Subchannel]:
        try:
            return self._method.instances.call(self._key, timeout, self.reports.add)
        except ConfigError:
            raise
        except DiscoveryError as error:
            self._waits &= not isinstance(error, Closed)
            late = self._waits and self.remaining() == 0
            code = _Code.DEADLINE_EXCEEDED if late else _Code.UNAVAILABLE
            raise ServiceUnavailable(str(error), code) from error

    def _fault(self, outcome: Any, call: Call[Subchannel]) -> Fault | None:
        """Classify a try's failure, or return None if the instance is not to blame for it."""
        code = outcome.code()
        if code is _Code.DEADLINE_EXCEEDED:  # with no time at all, it was not the instance's fault
            return Fault.SILENT if self._budget and not self.answered else None
        if code is not _Code.UNAVAILABLE:
            return Fault.ERROR if code in _ERRORS else None
        if (details := outcome.details() or "").startswith(_OWN_CREDENTIALS):
            return None
        # The text alone proves nothing, since a server may pass on the error of a call of its own.
        # Such an error names another address, and leaves this channel connected.
        is_ours = call.instance.host in details or f":{call.port}:" in details
        is_down = self._subchannel.state(try_to_connect=False) is State.TRANSIENT_FAILURE
        is_unsent = details.startswith(_NO_CONNECTION) and is_ours and is_down
        return Fault.NOT_SENT if is_unsent else Fault.UNABLE
