"""Calls to one member, with deadlines, the login and errors taken care of.

This uses python-etcd3's messages but not its client, whose watcher shares one thread, never
resumes, and spins while the server is down.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from discovery import DiscoveryError
from discovery.backend import AccessDenied, Endpoint, Settings, Unavailable

from ..transport.deadline import Deadline
from ..transport.errors import Failure, TimedOut
from ..transport.frames import Headers
from ..transport.http2_pool import Http2Pools
from ..transport.route import Routes
from .calls import Call, Rejected
from .errors import BadToken, from_text, is_bad_token
from .login import Login, Token
from .messages import etcdrpc

MIN_REPLY_LIMIT = 4 * 2**20  # a small max_bytes must leave room for the other requests' replies

# Makes a member without a quorum fail a request at once, instead of falling silent.
_HAS_LEADER = (b"hasleader", b"true")
_TLS_HINT = "Check whether it wants TLS, or a client certificate."


class Pending(NamedTuple):
    """A request that has been sent."""

    wait: Callable[[float], bool]
    result: Callable[[Deadline], Any]


class Channel:
    def __init__(
        self, endpoint: Endpoint, routes: Routes, settings: Settings, token: Token | None
    ) -> None:
        self.endpoint = endpoint
        self._routes = routes
        self._pools = Http2Pools(routes.to(endpoint))
        self._settings = settings
        self._timeout = settings.timeout
        self._max_bytes = max(settings.max_bytes, MIN_REPLY_LIMIT)
        self._token = token
        self._is_proxy = False

    def call(
        self,
        method: str,
        request: Any,
        right: str = "",
        *,
        timeout: float | None = None,
        needs_leader: bool = True,
    ) -> Any:
        """Send one request. `right` names the permission that it needs, for the error."""
        (reply,) = self.call_all(
            method, [request], right, timeout=timeout, needs_leader=needs_leader
        )
        return reply

    def call_all(
        self,
        method: str,
        requests: Sequence[Any],
        right: str,
        ignoring: tuple[type[Exception], ...] = (),
        *,
        timeout: float | None = None,
        needs_leader: bool = True,
    ) -> list[Any]:
        """Send the requests side by side, so that they share one round trip.

        A request that fails with one of the errors in `ignoring` has no reply in the result.
        """

        def send() -> list[Any]:
            replies, token = [], self._current_token()
            with self._calls(method, requests, token, right, needs_leader=needs_leader) as calls:
                for call in calls:
                    with contextlib.suppress(*ignoring):
                        deadline = Deadline(timeout or self._timeout)
                        replies.append(self._result(call, deadline, right, token))
            return replies

        try:
            return send()
        except BadToken:
            return send()

    @contextlib.contextmanager
    def ask(self, method: str, request: Any) -> Iterator[Pending]:
        """Send one request without a login, and yield a `Pending` instead of waiting for it."""
        with self._calls(method, [request], None, "") as (call,):
            yield Pending(call.wait, lambda deadline: self._result(call, deadline, "", None))

    @contextlib.contextmanager
    def stream(
        self, method: str, request: Any, right: str = "", *, needs_leader: bool = True
    ) -> Iterator[Call]:
        """Start a call whose sending side stays open. Errors inside the block are translated."""
        token = self._current_token()
        with self._calls(
            method, [request], token, right, needs_leader=needs_leader, stays_open=True
        ) as (call,):
            yield call

    def keep_alive(self, lease: int) -> int:
        """Renew a lease, and return its TTL.

        `etcd grpc-proxy` needs the call's sending side open until it has answered. A member gets a
        plain call, because an open one ends by a cancellation, which its metrics count as failed.
        """
        method, request = "Lease/LeaseKeepAlive", etcdrpc.LeaseKeepAliveRequest(ID=lease)
        if not self._is_proxy:
            try:
                return int(self.call(method, request).TTL)
            except Unavailable as error:
                if not any(text in str(error) for text in ("context canceled", _NO_REPLY)):
                    raise
            self._is_proxy = True
        with self.stream(method, request) as call:
            return int(_required(call.next(Deadline(self._timeout))).TTL)

    def ping(self, timeout: float | None = None) -> int:
        """Return the revision from a quorum, or 0 if a quorum answered but denied the read."""
        request = etcdrpc.RangeRequest(key=b"discovery-ping", count_only=True)
        try:
            return int(self.call("KV/Range", request, timeout=timeout).header.revision)
        except AccessDenied as error:
            if "permission denied" not in str(error):  # rights are checked after the quorum
                raise
            return 0

    def to_member(self, endpoint: Endpoint) -> "Channel":
        """Open a channel to another member, without the login: its address is not from the URL."""
        return Channel(endpoint, self._routes, self._settings, None)

    def close(self) -> None:
        self._pools.close()

    @contextlib.contextmanager
    def _calls(
        self,
        method: str,
        requests: Sequence[Any],
        token: bytes | None,
        right: str,
        *,
        needs_leader: bool = True,
        stays_open: bool = False,
    ) -> Iterator[list[Call]]:
        metadata: Headers = (_HAS_LEADER,) if needs_leader else ()
        metadata += ((b"token", token),) if token else ()
        calls: list[Call] = []
        with self._pools.for_this_thread() as pool, self._translating(right, token):
            try:
                for request in requests:
                    calls.append(
                        Call(
                            pool, method, request, metadata, self._max_bytes, stays_open=stays_open
                        )
                    )
                yield calls
            finally:
                for call in calls:
                    call.cancel()

    def _result(self, call: Call, deadline: Deadline, right: str, token: bytes | None) -> Any:
        with self._translating(right, token):
            return _required(call.result(deadline))

    @contextlib.contextmanager
    def _translating(self, right: str, token: bytes | None) -> Iterator[None]:
        # Errors are not chained: the cause holds the request, so a report could show a password.
        try:
            yield
        except Failure as failure:
            if isinstance(failure, TimedOut) and self._token and token:
                # A restored etcd never answers a request whose token is newer than its own state.
                self._token.forget(token)
            raise failure.as_error(f"etcd at {self.endpoint}", _TLS_HINT) from None
        except Rejected as rejection:
            raise self._meaning(str(rejection), right, token) from None

    def _meaning(self, text: str, right: str, token: bytes | None) -> DiscoveryError:
        """Return the error for a rejected call. A bad token is dropped, to force a new login."""
        # Tokens expire, and a server's restart or any change of roles invalidates them.
        text = text.replace(token.decode(), "...") if token else text
        wants_login = token == b"" and "user name is empty" in text
        if self._token and token is not None and (wants_login or is_bad_token(text)):
            self._token.forget(token)
            return BadToken(f"etcd at {self.endpoint}: {text}. Logging in again.")
        return from_text(text, self.endpoint, right)

    def _current_token(self) -> bytes | None:
        """Return the token: None if no user is given, and empty if the cluster wants no login."""
        return self._token.get(self._authenticate) if self._token else None

    def _authenticate(self, login: Login) -> bytes:
        request = etcdrpc.AuthenticateRequest(name=login.user, password=login.password)
        with self._calls("Auth/Authenticate", [request], None, "") as (call,):
            try:
                return str(_required(call.result(Deadline(self._timeout))).token).encode()
            except Rejected as rejection:
                if "authentication is not enabled" not in str(rejection):
                    raise
                return b""


_NO_REPLY = "ended the call without a reply."


def _required(reply: Any) -> Any:
    if reply is None:
        raise Failure(_NO_REPLY)
    return reply
