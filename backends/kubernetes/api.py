"""Requests to the apiserver, and what its replies mean to the core."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from discovery.backend import AccessDenied, HistoryGone, Overloaded, Refused, Settings, Unavailable

from ..transport.errors import Failure
from ..transport.http1 import Message, Reply
from ..transport.http1_pool import Http1Pool
from ..transport.route import Route, Routes
from ..transport.tls import Tls
from .config import Cluster
from .credentials import Login

T = TypeVar("T")
Exchange = Callable[[list[Message], float], list[Reply]]


class Resource(NamedTuple):
    """One kind of object in one namespace, with the verbs that a Role must allow on it."""

    group: str
    plural: str
    verbs: str
    namespace: str

    @property
    def path(self) -> str:
        return f"/apis/{self.group}/v1/namespaces/{self.namespace}/{self.plural}"


class Request(NamedTuple):
    resource: Resource | None
    name: str = ""
    """An object's name, or the whole path if `resource` is None."""
    params: Mapping[str, object] = {}
    method: str = "GET"
    body: object = None
    expected: Container[int] = (200,)
    accept: str = "application/json"


class Status(msgspec.Struct):
    """How the server explains an error."""

    code: int
    message: str = ""


# While a server starts, it denies even this request to users who have the right.
_READY = Request(None, "/readyz", expected=(200, 403, 404, 500))


class Api:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.name = f"Kubernetes at {cluster.endpoint}"
        self.settings = settings
        self._cluster = cluster
        self._tls = cluster.credentials.tls
        self._closed = False
        self.pool = Http1Pool(self._route_with(self._tls), settings.max_bytes, settings.ttl)

    def send(self, request: Request) -> Reply:
        return self.send_all([request])[0]

    def send_all(
        self, requests: Sequence[Request], exchange: Exchange | None = None
    ) -> list[Reply]:
        """Send the requests in order, in one round trip. Raise for the first unexpected status.

        A watch passes its own `exchange` function, since its reply has no end.
        """
        replies = self._attempt(requests, exchange)
        denial = next((each for each in replies if each.code == 403 and requests != [_READY]), None)
        if denial:  # a server that is starting does not know the Roles yet
            self.require_ready(f" It answered 403: {_status_of(denial).message[:500]}")
        if denial or any(each.code == 401 for each in replies):
            replies = self._attempt(requests, exchange)
        for request, reply in zip(requests, replies, strict=True):
            if reply.code not in request.expected:
                pause = reply.headers.get("retry-after", "")
                raise self.refusal(_status_of(reply), request.resource, pause)
        return replies

    def require_ready(self, details: str = "") -> None:
        """Raise `Unavailable` unless the server has loaded the Roles and its etcd answers."""
        if self.send(_READY).code in (403, 500):
            raise Unavailable(
                f"{self.name} is not ready, or hides /readyz. It may be starting, or have lost its"
                f" etcd.{details}"
            )

    def decode(self, data: bytearray | memoryview, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind, strict=False)  # versions come as text
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Unavailable(
                f"{self.name} sent a reply that is not an apiserver's ({error}). Check the server's"
                " address, and any proxy in between."
            ) from None

    def refusal(self, status: Status, resource: Resource | None, pause: str = "") -> Exception:
        said = f"{self.name} answered {status.code}: {status.message[:500].rstrip('.')}."
        if status.code == 401:
            return AccessDenied(f"{said} The credentials are unknown, expired or revoked.")
        if status.code == 403 and resource:
            return AccessDenied(
                f"{said} Bind a Role in the namespace {resource.namespace!r} that allows"
                f" {resource.verbs} on {resource.plural} in the API group {resource.group}."
            )
        if status.code == 410:
            return HistoryGone(f"{said} Reading it again.")
        if status.code == 429:
            seconds = int(pause) if pause.isdecimal() and len(pause) < 9 else None
            return Overloaded(f"{said} Backing off.", retry_after=seconds)
        if status.code in (400, 403, 404, 413, 422):
            return Refused(said)
        return Unavailable(f"{said} Check the apiserver and its etcd.")

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise failure.as_error(self.name) from None

    def close(self) -> None:
        self._closed = True
        self.pool.close()
        self._cluster.credentials.rest()

    def _attempt(self, requests: Sequence[Request], exchange: Exchange | None) -> list[Reply]:
        credentials = self._cluster.credentials
        login = credentials.get(self.settings.timeout, lambda: self._closed)
        if login.tls != self._tls:
            self.pool.reroute(self._route_with(login.tls))
            self._tls = login.tls  # set last, or another thread would dial by the old route
        messages = [self._message(each, login) for each in requests]
        with self.translating():
            replies = (exchange or self.pool.exchange)(messages, self.settings.timeout)
        accepted = all(each.code != 401 for each in replies)
        credentials.judged(login, accepted=accepted)
        if not accepted:  # a connection keeps the certificate that it was made with
            self.pool.reroute(self._route_with(login.tls))
        return replies

    def _route_with(self, tls: Tls) -> Route:
        return Routes(tls, "http/1.1", self.settings.timeout).to(self._cluster.endpoint)

    def _message(self, request: Request, login: Login) -> Message:
        resource, name = request.resource, request.name
        path = f"{resource.path}/{name}".removesuffix("/") if resource else name
        url = quote(self._cluster.base_path + path, safe="/%:")
        headers = {"Accept": request.accept, "User-Agent": "discovery-watch"}
        if login.token:
            headers["Authorization"] = f"Bearer {login.token}"
        if request.body is not None:
            headers["Content-Type"] = "application/json"
        return Message(
            request.method,
            url + (f"?{urlencode(request.params)}" if request.params else ""),
            headers,
            None if request.body is None else msgspec.json.encode(request.body),
            may_be_long="labelSelector" in request.params and "watch" not in request.params,
        )


def _status_of(reply: Reply) -> Status:
    """Return the status in an error reply. A proxy's text is left out: it may echo the token."""
    try:
        return Status(reply.code, msgspec.json.decode(reply.buffer, type=Status).message)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Status(reply.code, "no reason was given, so a proxy may have answered")
