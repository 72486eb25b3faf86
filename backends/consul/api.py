"""py-consul over our own transport, and what an agent's replies mean to the core."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import consul.base
import msgspec

from discovery.backend import AccessDenied, Endpoint, Overloaded, Refused, Settings, Unavailable

from ..transport.errors import Failure
from ..transport.http1 import Http1Connection, Message, Reply
from ..transport.http1_pool import Http1Pool
from .credentials import Credentials

T = TypeVar("T")
Params = Sequence[tuple[str, object]]
Callback = Callable[[Reply], Any]

CONSISTENT = ("consistent", "")
STALE = ("stale", "")
NO_RIGHT = "no ACL right for this request, so check any proxy in between"
_DATACENTERS_RIGHT = "no ACL right to list datacenters, so check any proxy in between"
_SHARE_HINT = "With share=True, a host's workers need only one set of connections."
LIMIT_HINT = f"This host may be at the agent's limits.http_max_conns_per_client. {_SHARE_HINT}"


class Request(NamedTuple):
    method: str
    path: str
    right: str
    """The ACL right that the request needs. It is named in the error if access is denied."""
    params: Params = ()
    body: bytes | None = None
    expected: Container[int] = (200, 404)
    may_be_long: bool = False


class Api:
    def __init__(
        self,
        pool: Http1Pool,
        endpoint: Endpoint,
        settings: Settings,
        credentials: Credentials,
        base_path: str,
        timeout: float | None = None,
    ) -> None:
        def params(**names: str) -> Params:
            options = settings.options
            return [(name, options[option]) for name, option in names.items() if option in options]

        self.pool = pool
        self.name = f"Consul at {endpoint}"
        self.datacenter = params(dc="datacenter")
        """The `dc` parameter for watches and keys. Sessions and records use the agent's own."""
        self.tenancy = dict(params(Namespace="namespace", Partition="partition"))
        """Fields for each operation of a transaction, since `/v1/txn` ignores them in the URL."""
        self._has_acls: bool | None = None
        self._tenancy_params = params(ns="namespace", partition="partition")
        self._endpoint = endpoint
        self._settings = settings
        self._timeout = timeout or settings.timeout
        self._credentials = credentials
        self._base_path = base_path

    def with_timeout(self, timeout: float) -> "Api":
        """Return an `Api` that uses the same connections, with another timeout per request."""
        return Api(
            self.pool, self._endpoint, self._settings, self._credentials, self._base_path, timeout
        )

    def client(self, right: str) -> Any:
        """Return a py-consul client for requests that need the ACL right `right`."""
        return _Client(_Transport(right, self._call))

    def send_all(self, requests: Sequence[Request]) -> list[Reply]:
        """Send the requests in order, in one round trip. Raise for the first unexpected status."""
        if not requests:
            return []
        with self._translating():
            replies = self.pool.exchange(self._messages(requests), self._timeout)
        return [self._expected(*each) for each in zip(requests, replies, strict=True)]

    def hold(self) -> Http1Connection:
        with self._translating():
            return self.pool.hold()

    def long_poll(self, connection: Http1Connection, request: Request, wait: float) -> Reply | None:
        """Send a query that blocks for up to `wait` seconds. If this returns None, ask again."""
        with self._translating():
            (message,) = self._messages([request])
            reply = self.pool.long_poll(connection, message, self._timeout, wait)
        return reply and self._expected(request, reply)

    def request(
        self,
        method: str,
        path: str,
        params: Params = (),
        *,
        right: str,
        expected: Container[int] = (200, 404),
    ) -> Reply:
        return self.send_all([Request(method, path, right, params, expected=expected)])[0]

    def get(self, path: str, kind: type[T], params: Params = (), *, right: str) -> T:
        return self.decode(self.request("GET", path, params, right=right), kind)

    def decode(self, reply: Reply, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(reply.buffer, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self.bad_reply(reply, str(error)) from None

    def index(self, reply: Reply) -> int:
        """Return the reply's index. Raise if it has none, so a proxy's 404 is not read as empty."""
        index = reply.headers.get("x-consul-index", "")
        if not (index.isascii() and index.isdecimal() and len(index) <= 20):
            raise self.bad_reply(reply, "it has no X-Consul-Index")
        return max(1, int(index))  # a query at index 0 would not block

    def has_acls(self) -> bool:
        if self._has_acls is None:
            try:
                self.request("GET", "/v1/acl/token/self", right=NO_RIGHT)
                self._has_acls = True
            except (AccessDenied, Refused) as error:
                self._has_acls = "ACL support disabled" not in str(error)
        return self._has_acls

    def require_written(self, result: object) -> None:
        """Raise `Unavailable` if py-consul's result of a write is false."""
        # py-consul turns a 404 into a false result, and only a proxy answers a write with 404.
        if not result:
            raise Unavailable(f"{self.name} did not confirm a write. Check any proxy in between.")

    def bad_reply(self, reply: Reply, reason: str) -> Unavailable:
        return Unavailable(
            f"{self.name} sent a reply that is not Consul's ({reason}; status {reply.code},"
            f" {self._excerpt(reply)!r}). Check the port, and any proxy in between."
        )

    def datacenters(self) -> list[str]:
        """Return the known datacenters, nearest first. The first is the agent's own."""
        return self.get("/v1/catalog/datacenters", list[str], right=_DATACENTERS_RIGHT)

    def _call(self, request: Request, callback: Callback) -> Any:
        (reply,) = self.send_all([request])
        try:
            return callback(reply)
        except consul.NotFound:
            raise
        except (consul.ConsulException, ValueError):
            raise self.bad_reply(reply, "it is not the JSON that was expected") from None

    def _url(self, request: Request) -> str:
        params = [*request.params, *self._tenancy_params]
        path = quote(self._base_path + request.path, safe="/:")
        return path + (f"?{urlencode(params)}" if params else "")

    def _excerpt(self, reply: Reply) -> str:
        text, token = str(reply.buffer[:1000], errors="replace"), self._credentials.token.last
        return " ".join((text.replace(token, "...") if token else text).split())[:200]

    def _messages(self, requests: Sequence[Request]) -> list[Message]:
        headers = self._credentials.headers()
        return [
            Message(
                each.method,
                self._url(each),
                headers,
                each.body,
                each.may_be_long,
                is_repeatable=each.path != "/v1/txn",
            )
            for each in requests
        ]

    def _expected(self, request: Request, reply: Reply) -> Reply:
        if reply.code not in request.expected:
            raise self.refusal(reply, request.right)
        return reply

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise failure.as_error(self.name, LIMIT_HINT) from None

    def refusal(self, reply: Reply, right: str) -> Exception:
        text = self._excerpt(reply)
        said = f"{self.name} answered {reply.code} {text!r}."
        if "ACL not found" in text:
            return AccessDenied(f"{said} The token is unknown, expired or revoked.")
        if reply.code in (401, 403) or "Permission denied" in text:
            return AccessDenied(f"{said} The token needs {right}.")
        # A 503 alone does not count as overload, because it can also mean that a server is lost.
        if reply.code == 429 or "rate limit" in text:
            return Overloaded(
                f"{said} Backing off. See the agent's limits.http_max_conns_per_client, and the"
                f" servers' limits.request_limits. {_SHARE_HINT}"
            )
        # Release 1.21.5 refuses a key with a 500.
        if reply.code in (400, 413, 414, 431) or "invalid key name" in text:
            return Refused(said)
        if "No path to datacenter" in text and self.datacenter and right != _DATACENTERS_RIGHT:
            wanted, known = self._settings.options["datacenter"], ", ".join(self.datacenters())
            return Unavailable(
                f"{said} It cannot reach the datacenter {wanted!r}. It knows {known}."
            )
        return Unavailable(f"{said} Check that the cluster has a leader.")


@functools.lru_cache(maxsize=256)  # building a client takes longer than a request does
def prepare(right: str) -> Any:
    """Return a py-consul client whose methods return a `Request` instead of sending it."""
    return _Client(_Transport(right, lambda request, callback: request))


class _Transport:
    """The part of `consul.base.HTTPClient` that our calls use."""

    def __init__(self, right: str, send: Callable[[Request, Callback], Any]) -> None:
        self.put = functools.partial(self._request, "PUT")
        self.delete = functools.partial(self._request, "DELETE")
        self._right = right
        self._send = send

    def _request(self, method: str, callback: Callback, path: str, **parts: Any) -> Any:
        data = parts.get("data") or b""
        body = data.encode() if isinstance(data, str) else data
        request = Request(method, path, self._right, parts.get("params") or (), body)
        return self._send(request, callback)


class _Client(consul.base.Consul):  # type: ignore[misc]
    """py-consul, with its address, token and TLS settings replaced by the transport's."""

    def __init__(self, transport: _Transport) -> None:
        self._transport = transport
        super().__init__(host="unused", port=1)
        self.token = None  # or $CONSUL_HTTP_TOKEN would go into some bodies, which Consul refuses

    def http_connect(self, *unused: object) -> _Transport:
        return self._transport
