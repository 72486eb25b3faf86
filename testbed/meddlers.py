"""Things that stand between a client and a real server, and misbehave on request."""

import http.client
import itertools
import math
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BufferedReader
from typing import Any

import grpc
from etcd3 import etcdrpc

from discovery._cli.local import Server

from .cable import Listener
from .etcd import Etcd

Reply = tuple[int, dict[str, str], bytes]  # the status, the headers and the body


def read_request(file: BufferedReader) -> tuple[str, http.client.HTTPMessage, bytes] | None:
    """The request line, the headers and the body, or None at the end of the connection."""
    line = file.readline().decode()
    if not line:
        return None
    headers = http.client.parse_headers(file)
    return line, headers, file.read(int(headers.get("Content-Length", 0)))


def http_reply(status: int, body: bytes, headers: Iterable[tuple[str, str]] = ()) -> bytes:
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *map(": ".join, headers)]
    return "\r\n".join([*lines, "", ""]).encode() + body


class ConsulMeddler(Listener):
    """Forwards HTTP. `meddle(url, status, headers, body)` may return another such triple."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.url = f"consul://{self.address}"
        self.muted = False
        self.requests: list[str] = []
        self.requests_per_connection, self.announces_close = math.inf, True
        self.meddle: Callable[[str, int, dict[str, str], bytes], Reply | None] = lambda *_: None
        self.ports: Iterator[int] = itertools.repeat(server.port)
        """It gives the server's port for each new connection."""
        self._last_state = b""

    def drop_next_event(self, *, lasting: bool = True) -> None:
        """Pass on the next index with the contents from before.

        If that is `lasting`, it goes on until someone reads a prefix in full. A blocking query that
        is waiting by then gets the old contents too, or it could do the audit's work.
        """
        previous = self._last_state
        dropped: list[str] = []
        waiting: list[str] = []

        def last(url: str, status: int, headers: dict[str, str], body: bytes) -> Reply | None:
            if url not in waiting:
                return None
            waiting.clear()
            return status, headers, previous

        def stale(url: str, status: int, headers: dict[str, str], body: bytes) -> Reply | None:
            if "index=" in url and body != previous and (lasting or not dropped):
                dropped.append(url)
                return status, headers, previous
            if dropped and "recurse" in url:
                latest = [each for each in self.requests if "index=" in each][-1].split()[1]
                if lasting and latest not in dropped:
                    waiting.append(latest)
                self.meddle = last
            return None

        self.meddle = stale

    def serve(self, client: socket.socket) -> None:
        with client.makefile("rb") as file:
            served, port = 0, next(self.ports)
            while served < self.requests_per_connection and (request := read_request(file)):
                served += 1
                line, headers, body = request
                method, url, _ = line.split(" ")
                self.requests.append(f"{method} {url}")
                reply = self._forward(method, url, headers, body, port)
                if reply and not (self.muted and "index=" in url):
                    status, fields, body = self.meddle(url, *reply) or reply
                    if served == self.requests_per_connection and self.announces_close:
                        fields = {**fields, "Connection": "close"}
                    client.sendall(http_reply(status, body, fields.items()))
                    if ("recurse" in url or "/health/service" in url) and "filter" not in url:
                        self._last_state = body
                elif not reply:
                    return

    def _forward(
        self, method: str, url: str, headers: http.client.HTTPMessage, body: bytes, port: int
    ) -> Reply | None:
        del headers["Accept-Encoding"]
        with self.tracked(socket.socket()) as sock:
            sock.connect(("127.0.0.1", port))
            upstream = http.client.HTTPConnection("127.0.0.1")
            upstream.sock = sock
            upstream.request(method, url, body, dict(headers))
            with upstream.getresponse() as reply:
                fields = {k: v for k, v in reply.getheaders() if k.startswith("X-Consul")}
                return reply.status, fields, reply.read()
        return None


class EtcdMeddler(grpc.GenericRpcHandler):
    """Forwards gRPC. `before_range(request)` and `meddle(watch_reply)` see what passes."""

    def __init__(self, cluster: Etcd) -> None:
        self.muted = False
        self.refusals: dict[str, tuple[grpc.StatusCode, str]] = {}
        self.before_range: Callable[[Any], object] = lambda request: None
        self.meddle: Callable[[Any], object] = lambda reply: None
        self._upstream = cluster.channel()
        self._pool = ThreadPoolExecutor(16)
        pings = [("grpc.http2.max_ping_strikes", 0)]  # as etcd does, it takes clients' keepalives
        self._server = grpc.server(self._pool, [self], options=pings)
        self.url = f"etcd://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self) -> "EtcdMeddler":
        self._server.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.stop(0).wait()
        self._upstream.close()
        self._pool.shutdown()

    def drop_next_event(self) -> None:
        def once(reply: Any) -> None:
            if reply.events:
                del reply.events[-1]
                self.meddle = lambda reply: None

        self.meddle = once

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes]":
        def forward(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            if refusal := self.refusals.get(details.method.removeprefix("/etcdserverpb.")):
                context.abort(*refusal)
            if details.method.endswith("/Range"):
                self.before_range(etcdrpc.RangeRequest.FromString(request))
            start: Any = self._upstream.unary_stream(details.method)
            call = start(request)
            if not context.add_callback(call.cancel):
                call.cancel()
            try:
                for reply in call:
                    if not details.method.endswith("/Watch"):
                        yield reply
                    elif not self.muted:
                        message = etcdrpc.WatchResponse.FromString(reply)
                        had_events = bool(message.events)
                        self.meddle(message)
                        if message.events or not had_events:  # or it would be a progress report
                            yield message.SerializeToString()
            except grpc.RpcError as error:
                context.abort(error.code(), error.details() or "")

        return grpc.unary_stream_rpc_method_handler(forward)


def meddler_for(cluster: Any) -> EtcdMeddler | ConsulMeddler:
    return EtcdMeddler(cluster) if cluster.kind == "etcd" else ConsulMeddler(cluster.server)
