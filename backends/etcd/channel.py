"""One gRPC channel to one member, with deadlines, the login and errors taken care of.

This uses python-etcd3's messages but not its client, whose watcher shares one thread, never
resumes, and spins while the server is down.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from discovery.backend import AccessDenied, Endpoint, Settings, Unavailable
from discovery.toolkit import Process

from ..tls import Tls
from . import startup
from .errors import from_rpc, is_bad_token
from .forking import ActiveCall, fork_barrier
from .greenlets import adapt_to_gevent, reserve_gevent_thread
from .internals import free_cancelled, start_half_open
from .login import Login
from .messages import etcdrpc

Metadata = tuple[tuple[str, str], ...]

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # $http_proxy is not meant for the registry
    ("grpc.use_local_subchannel_pool", 1),  # a new channel starts without the old one's backoff
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),  # backing off is the core's job
    ("grpc.max_reconnect_backoff_ms", 200),
    ("SingleThreadedUnaryStream", 1),  # a stream is read by its watch thread, and by no other
)

_REPLIES = {
    "Auth/Authenticate": etcdrpc.AuthenticateResponse,
    "Cluster/MemberList": etcdrpc.MemberListResponse,
    "KV/DeleteRange": etcdrpc.DeleteRangeResponse,
    "KV/Put": etcdrpc.PutResponse,
    "KV/Range": etcdrpc.RangeResponse,
    "KV/Txn": etcdrpc.TxnResponse,
    "Lease/LeaseGrant": etcdrpc.LeaseGrantResponse,
    "Lease/LeaseKeepAlive": etcdrpc.LeaseKeepAliveResponse,  # a stream of one request, one reply
    "Lease/LeaseRevoke": etcdrpc.LeaseRevokeResponse,
    "Lease/LeaseTimeToLive": etcdrpc.LeaseTimeToLiveResponse,
    "Maintenance/Status": etcdrpc.StatusResponse,
    "Watch/Watch": etcdrpc.WatchResponse,
}

MIN_REPLY_LIMIT = 4 * 2**20  # a small max_bytes must leave room for the other requests' replies

# Makes a member without a quorum fail requests and end watches, instead of falling silent.
_HAS_LEADER = ("hasleader", "true")


class PausedForFork(Exception):
    """The stream was cancelled so that the process could fork. It may be opened again."""


class Channel:
    def __init__(
        self, endpoint: Endpoint, settings: Settings, login: Login | None, tls: Tls
    ) -> None:
        adapt_to_gevent()
        self.endpoint = endpoint
        self._settings = settings
        self._timeout = settings.timeout
        self._login = login
        self._tls = tls
        self._token: str | None = None
        self._closed = self._is_proxy = False
        self._process = Process()
        target = f"dns:///{endpoint}"  # without "dns:", a host called "unix" would be a scheme
        # gRPC refuses a longer reply from its first bytes, before it has taken any memory.
        longest = min(max(settings.max_bytes, MIN_REPLY_LIMIT), 2**31 - 1)
        options: list[tuple[str, object]] = [
            *_OPTIONS,
            ("grpc.max_receive_message_length", longest),
        ]
        pems = tls.pems() if endpoint.transport == "https" else None
        if pems and tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        startup.opening(self)
        with fork_barrier.inside(lambda: None):
            if pems:
                credentials = grpc.ssl_channel_credentials(*pems)
                self._grpc = grpc.secure_channel(target, credentials, options)
            else:
                self._grpc = grpc.insecure_channel(target, options)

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

        def send() -> Any:
            metadata = self._metadata(needs_leader)
            return self._send(method, request, metadata, timeout or self._timeout)

        with self.translating(right):
            try:
                return send()
            except grpc.RpcError as error:
                if not self.forget_bad_token(error.details() or ""):
                    raise
            return send()

    @contextlib.contextmanager
    def stream(self, method: str, request: Any, timeout: float | None = None) -> Iterator[Any]:
        """Start a call without waiting for it, and give the iterator of its replies."""
        start: Any = self._grpc.unary_stream(
            f"/etcdserverpb.{method}", type(request).SerializeToString, _REPLIES[method].FromString
        )
        if method in ("Watch/Watch", "Lease/LeaseKeepAlive"):
            start = functools.partial(start_half_open, start)
        metadata = self._metadata(needs_leader=True)
        with self._inside() as active, reserve_gevent_thread():
            call: Any = start(request, timeout=timeout, metadata=metadata)
            if timeout is None:
                active.note_stream(call.cancel)
            try:
                yield call
            except grpc.RpcError:
                if not active.paused:
                    raise
                raise PausedForFork from None
            finally:
                call.cancel()
                # After a KeyboardInterrupt, gRPC has freed it already.
                with contextlib.suppress(KeyError):
                    free_cancelled(call)

    def call_all(
        self,
        method: str,
        requests: Sequence[Any],
        right: str,
        ignoring: tuple[type[Exception], ...] = (),
    ) -> list[Any]:
        """Send the requests side by side, so that they share one round trip.

        A request that fails with one of the errors in `ignoring` has no reply in the result.
        """
        replies: list[Any] = []
        if len(requests) > 1:
            with self.translating(right), contextlib.ExitStack() as stack:
                calls = [self.stream(method, request, self._timeout) for request in requests]
                for call in list(map(stack.enter_context, calls)):
                    try:
                        replies.append(next(call))
                    except grpc.RpcError as error:
                        if self.forget_bad_token(error.details() or ""):
                            break
                        if not isinstance(from_rpc(error, self.endpoint, right), ignoring):
                            raise
                else:
                    return replies
        replies.clear()
        for request in requests:
            with contextlib.suppress(*ignoring):
                replies.append(self.call(method, request, right))
        return replies

    def keep_alive(self, lease: int) -> int:
        """Renew a lease, and return its TTL.

        `etcd grpc-proxy` needs the call's sending side open until it has answered. A member gets a
        plain call, because an open one ends by a cancellation, which its metrics count as failed.
        """
        method, request = "Lease/LeaseKeepAlive", etcdrpc.LeaseKeepAliveRequest(ID=lease)
        if not self._is_proxy:
            try:
                if (reply := self.call(method, request)) is not None:
                    return int(reply.TTL)
            except Unavailable as error:
                if "context canceled" not in str(error):
                    raise
            self._is_proxy = True
        with self.translating(""), self.stream(method, request, self._timeout) as replies:
            return int(next(replies).TTL)

    def ping(self, timeout: float | None = None) -> int:
        """The revision by a quorum, or 0 if the quorum answered but the user may not read."""
        request = etcdrpc.RangeRequest(key=b"discovery-ping", count_only=True)
        try:
            return int(self.call("KV/Range", request, timeout=timeout).header.revision)
        except AccessDenied as error:
            if "permission denied" not in str(error):  # rights are checked after the quorum
                raise
            return 0

    def to_member(self, endpoint: Endpoint) -> "Channel":
        """A channel to another member. Its address is not from the URL, so it gets no password."""
        return Channel(endpoint, self._settings, None, self._tls)

    def forget_bad_token(self, complaint: str) -> bool:
        """Drop the token if the server rejected it, and return whether a new login may help.

        Tokens expire, and a server's restart or any change of roles invalidates them.
        """
        bad = is_bad_token(complaint) or (self._token == "" and "user name is empty" in complaint)
        if bad:
            self._token = None
        return bad and self._login is not None

    @contextlib.contextmanager
    def translating(self, right: str) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            # Not chained: gRPC's error would hold the call, and so the request, in every report.
            raise from_rpc(error, self.endpoint, right) from None
        except ValueError:
            if not self._closed:
                raise
            raise Unavailable(f"the connection to etcd at {self.endpoint} is closed") from None

    def close(self) -> None:
        if not self._process.inherited:
            with fork_barrier.inside(lambda: None):
                self._abort()

    @contextlib.contextmanager
    def _inside(self) -> Iterator[ActiveCall]:
        with fork_barrier.inside(self._abort) as active:
            if self._process.inherited:
                raise Unavailable("the connection to etcd belongs to the parent process")
            yield active

    def _abort(self) -> None:
        self._closed = True
        startup.closing(self)
        self._grpc.close()

    def _send(self, method: str, request: Any, metadata: Metadata, timeout: float) -> Any:
        send = self._grpc.unary_unary(
            f"/etcdserverpb.{method}", type(request).SerializeToString, _REPLIES[method].FromString
        )
        with self._inside():
            return send(request, timeout=timeout, metadata=metadata)

    def _metadata(self, needs_leader: bool) -> Metadata:
        token = self._token
        if token is None and self._login:
            token = self._token = self._authenticate(self._login)
        metadata: Metadata = (_HAS_LEADER,) if needs_leader else ()
        return (*metadata, ("token", token)) if token else metadata

    def _authenticate(self, login: Login) -> str:
        request = etcdrpc.AuthenticateRequest(name=login.user, password=login.password)
        try:
            reply = self._send("Auth/Authenticate", request, (_HAS_LEADER,), self._timeout)
            return str(reply.token)
        except grpc.RpcError as error:
            if "authentication is not enabled" in (error.details() or ""):
                return ""
            raise
