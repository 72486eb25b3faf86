"""gRPC on HTTP/2: a call's headers, the framing of its messages, and its status."""

import struct
from typing import Any
from urllib.parse import unquote_to_bytes

from google.protobuf.message import DecodeError

from ..transport.deadline import Deadline
from ..transport.errors import Aborted, Failure, Garbled, NotHandled, TooLong
from ..transport.frames import Headers
from ..transport.http2 import Exchange
from ..transport.http2_pool import Http2Pool
from .messages import etcdrpc

ATTEMPTS = 5  # a request is sent again only if the server says that it has not acted on it
_PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its length

_REPLIES = {
    "Auth/Authenticate": etcdrpc.AuthenticateResponse,
    "Cluster/MemberList": etcdrpc.MemberListResponse,
    "KV/DeleteRange": etcdrpc.DeleteRangeResponse,
    "KV/Put": etcdrpc.PutResponse,
    "KV/Range": etcdrpc.RangeResponse,
    "KV/Txn": etcdrpc.TxnResponse,
    "Lease/LeaseGrant": etcdrpc.LeaseGrantResponse,
    "Lease/LeaseKeepAlive": etcdrpc.LeaseKeepAliveResponse,
    "Lease/LeaseRevoke": etcdrpc.LeaseRevokeResponse,
    "Lease/LeaseTimeToLive": etcdrpc.LeaseTimeToLiveResponse,
    "Maintenance/Status": etcdrpc.StatusResponse,
    "Watch/Watch": etcdrpc.WatchResponse,
}


class Rejected(Exception):
    """The call has ended with a status other than OK. The message is the server's own."""


class Messages:
    """Splits a reply's bytes into messages. An oversized one is refused by its 5-byte prefix."""

    def __init__(self, max_bytes: int) -> None:
        self.unread = bytearray()
        self._max_bytes = max_bytes

    def take(self) -> bytes | None:
        if len(self.unread) < _PREFIX.size:
            return None
        is_compressed, length = _PREFIX.unpack_from(self.unread)
        if is_compressed:
            raise Garbled("is compressed, or is not gRPC")
        if length > self._max_bytes:
            raise TooLong(self._max_bytes)
        if len(self.unread) < (end := _PREFIX.size + length):
            return None
        with memoryview(self.unread) as view:
            message = bytes(view[_PREFIX.size : end])
        del self.unread[:end]
        return message


class Call:
    """One request, which is sent at once, and its replies. Any thread may `cancel` it."""

    def __init__(
        self,
        pool: Http2Pool,
        method: str,
        request: Any,
        metadata: Headers,
        max_bytes: int,
        *,
        stays_open: bool = False,
    ) -> None:
        """`stays_open` leaves the sending side open, or `etcd grpc-proxy` would end the stream."""
        route, message = pool.route, request.SerializeToString()
        self._headers = (
            (b":method", b"POST"),
            (b":scheme", b"https" if route.tls else b"http"),
            (b":authority", route.authority),
            (b":path", f"/etcdserverpb.{method}".encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
            *metadata,
        )
        self._body = _PREFIX.pack(0, len(message)) + message
        self._stays_open = stays_open
        self._pool = pool
        self._reply_type = _REPLIES[method]
        self._messages = Messages(max_bytes)
        self._attempts = 0
        self._cancelled = False
        self._exchange = self._start()

    @property
    def is_receiving(self) -> bool:
        """Whether a part of a reply has come."""
        return bool(self._messages.unread or self._exchange.inbox)

    def wait(self, seconds: float) -> bool:
        """Wait, and return whether the server has answered or the call has failed. Never raises."""
        return self._exchange.wait(seconds)

    def next(self, deadline: Deadline | None = None) -> Any:
        """Return the next reply, or None if the call has ended with the status OK.

        Without a deadline, a reply may take any time to begin, but must then keep arriving.
        """
        while (message := self._messages.take()) is None:
            if deadline is None and self._messages.unread:
                deadline = Deadline(self._pool.route.timeout)
            if not self._receive(deadline):
                self._check_status()
                return None
        try:
            return self._reply_type.FromString(message)
        except DecodeError:
            raise Garbled("is not etcd's") from None

    def result(self, deadline: Deadline) -> Any:
        """Return the call's single reply once its status is OK, or None if there was no reply."""
        reply = self.next(deadline)
        if reply is not None and self.next(deadline) is not None:
            raise Garbled("has more than one message")
        return reply

    def cancel(self) -> None:
        self._cancelled = True
        self._exchange.cancel()

    def _start(self) -> Exchange:
        self._attempts += 1
        return self._pool.start(self._headers, self._body, stays_open=self._stays_open)

    def _receive(self, deadline: Deadline | None) -> bool:
        """Buffer more of the reply, resending an unhandled request. Return False at the end."""
        try:
            data = self._exchange.read(deadline.left if deadline else float("inf"))
        except NotHandled:
            if self._attempts == ATTEMPTS or self._exchange.fields:
                raise
            self._exchange = self._start()
            if self._cancelled:
                raise Aborted from None
            return True
        self._check_headers(has_body=bool(data))
        self._messages.unread += data
        if not data and self._exchange.has_ended and not self._exchange.inbox:
            return False
        if deadline:
            if data:
                deadline.note_progress(len(data))
            deadline.check()
        return True

    def _check_headers(self, *, has_body: bool) -> None:
        fields = self._exchange.fields
        status, kind = fields.get(b":status", b"200"), fields.get(b"content-type", b"")
        is_grpc = status == b"200" and (kind.startswith(b"application/grpc") or not has_body)
        if not (is_grpc or b"grpc-status" in fields):
            raise Garbled(f"is not gRPC (status {status[:3].decode('latin-1')})")

    def _check_status(self) -> None:
        fields = self._exchange.fields
        status = fields.get(b"grpc-status")
        if status is None:  # as when an etcd with TLS stops
            raise Failure("ended the call without a status. It may be stopping.")
        if status != b"0":
            text = unquote_to_bytes(fields.get(b"grpc-message") or b"gRPC status " + status)
            raise Rejected(text.decode(errors="replace"))
        if self._messages.unread:
            raise Garbled("is truncated")
