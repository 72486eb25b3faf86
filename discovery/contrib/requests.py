"""Call services by name with `requests`: `session(client).get("http://api.service/users")`."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import SplitResult, urlsplit

from discovery import Balancer, Client, DiscoveryError, Instance
from discovery.toolkit import PerProcess

from ._calls import Call, Fault, OnAttempt, Options
from ._extras import needing
from ._http import IDEMPOTENT, Naming, Router, fault_of_status, shallow_copy
from ._pool import Pools

with needing("requests", is_extra=True):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter

__all__ = ["ServiceAdapter", "ServiceUnavailable", "session"]

# An error's type does not tell whether it came during a TLS handshake, or after the request.
_is_dialing = contextvars.ContextVar("is_dialing", default=False)

_INSTANCE_FAULTS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)


class ServiceUnavailable(requests.ConnectionError, DiscoveryError):
    """There was no instance to send the request to. `__cause__` says why."""


def session(client: Client, **options: Any) -> requests.Session:
    """Return a `requests.Session` that sends URLs such as `http://api.service/` to a service.

    It has a `ServiceAdapter` mounted for http and https. The `options` are that adapter's.
    """
    made, adapter = requests.Session(), ServiceAdapter(client, **options)
    made.mount("http://", adapter)
    made.mount("https://", adapter)
    return made


class ServiceAdapter(HTTPAdapter):
    """A requests adapter that sends a request for `http://NAME.service/` to an instance of NAME.

    `suffix` is the ending that marks a host as a service, and other URLs are sent as usual. When it
    is safe, a failed request is retried on another instance, up to `attempts` tries in all. The
    other options are described in docs/http.md.
    """

    def __init__(
        self,
        client: Client,
        *,
        suffix: str = ".service",
        balancers: Mapping[str, Balancer] | None = None,
        attempts: int = 3,
        key: Callable[[requests.PreparedRequest], str | bytes | None] | None = None,
        server_name: Callable[[Instance], str] | None = None,
        max_age: float | None = None,
        port: str | int | None = None,
        host_header: Callable[[Instance], str] | None = None,
        tls: Callable[[Instance], object] | None = None,
        timeout: float | tuple[float, float] = (3.05, 30.0),
        pool_maxsize: int = 10,
        on_attempt: OnAttempt | None = None,
    ) -> None:
        super().__init__(pool_maxsize=pool_maxsize)
        options = Options.of(client, port, attempts, max_age, on_attempt)
        self._router = Router(client, suffix, balancers, options)
        self._pools = _new_pools()
        self._key = key
        self._naming = Naming(server_name, host_header, tls)
        self._timeout = timeout
        self._maxsize = pool_maxsize

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        url = urlsplit(request.url or "")
        service = self._router.service_of(host := url.hostname or "")
        if service is None:
            return super().send(request, stream, timeout, verify, cert, proxies)
        key = self._key(request) if self._key else None
        try:
            call = Call(self._router.route(service), self._pools.get()[service], key)
        except DiscoveryError as error:
            raise ServiceUnavailable(error, request=request) from error
        try:
            while True:
                adapter, outgoing = self._begin(call, request, url, host)
                try:
                    response = adapter.send(
                        outgoing, stream, timeout or self._timeout, verify, cert
                    )
                    if not stream:  # read here, so that a reply that breaks off is retried
                        _ = response.content
                except _INSTANCE_FAULTS as error:
                    if call.retry(_fault(error), error, lambda: _is_repeatable(request)):
                        continue
                    raise
                if response.status_code < 500 or not _retries_reply(call, request, response):
                    break
                response.close()
        except BaseException as error:
            _is_dialing.set(False)  # another request's body iterator may have made this call
            call.finish(error)
            raise
        call.succeed()  # unless it has just been counted as a failure
        call.finish()
        self._naming.mend_redirect(response.headers, url.netloc.rpartition("@")[2])
        response.request, response.connection, response.url = request, self, request.url or ""
        return response

    def close(self) -> None:
        super().close()
        for adapter in self._pools.get().drain():
            adapter.close()

    def __deepcopy__(self, memo: dict[int, object]) -> "ServiceAdapter":
        """Return a copy with the same client and balancers, and connections of its own."""
        twin = shallow_copy(self)
        vars(twin).update(_pools=_new_pools())
        HTTPAdapter.__init__(twin, pool_maxsize=self._maxsize, max_retries=self.max_retries)
        return twin

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ServiceAdapter cannot be pickled: make one in each process")

    def _begin(
        self,
        call: "Call[_InstanceAdapter]",
        request: requests.PreparedRequest,
        url: SplitResult,
        host: str,
    ) -> tuple["_InstanceAdapter", requests.PreparedRequest]:
        call.begin()
        instance, outgoing = call.instance, shallow_copy(request)
        headers = outgoing.headers = request.headers.copy()
        names = dict(headers.lower_items())
        if "proxy-authorization" in names:  # a redirect adds it, but we use no proxy
            del headers["Proxy-Authorization"]
        if "host" not in names:
            headers["Host"] = self._naming.host(instance, url.netloc.rpartition("@")[2])
        if (scheme := self._naming.scheme(instance, url.scheme)) != url.scheme:
            outgoing.url = url._replace(scheme=scheme).geturl()
        name = self._naming.certified_name(instance, host)
        adapter = call.connection(
            (scheme, name), lambda: _InstanceAdapter(instance.host, call.port, name, self._maxsize)
        )
        return adapter, outgoing


class _InstanceAdapter(HTTPAdapter):
    """Connects to one instance, whatever the URL's host. With TLS, its certificate needs `name`."""

    def __init__(self, host: str, port: int, name: str, maxsize: int) -> None:
        super().__init__(pool_maxsize=maxsize)
        self._address = {"host": host, "port": port}
        self._name = name
        self._latest: tuple[object, Any] = None, None

    def get_connection_with_tls_context(
        self, request: requests.PreparedRequest, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        """Return the urllib3 pool, cached because finding it costs more than all the routing."""
        settings, pool = self._latest
        if settings != (verify, cert):
            pool = super().get_connection_with_tls_context(request, verify, proxies, cert)
            is_secure = isinstance(pool, urllib3.HTTPSConnectionPool)
            pool.ConnectionCls = _HttpsConnection if is_secure else _HttpConnection
            self._latest = (verify, cert), pool
        return pool

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        where, tls = super().build_connection_pool_key_attributes(request, verify, cert)
        names = {"server_hostname": self._name} if where["scheme"] == "https" else {}
        return {**where, **self._address}, {**tls, **names}

    def close(self) -> None:
        pools = self.poolmanager.pools
        for pool in map(pools.get, pools.keys()):  # urllib3 leaves this to the garbage collector
            if pool:
                pool.close()
        super().close()


class _HttpConnection(urllib3.connection.HTTPConnection):
    def connect(self) -> None:
        _is_dialing.set(True)
        super().connect()
        _is_dialing.set(False)


class _HttpsConnection(_HttpConnection, urllib3.connection.HTTPSConnection):
    pass


def _new_pools() -> PerProcess[Pools[_InstanceAdapter]]:
    return PerProcess(lambda parent: Pools(_InstanceAdapter.close))


def _fault(error: Exception) -> Fault:
    reason = error.args[0] if error.args else None
    was_dialing = _is_dialing.get()
    _is_dialing.set(False)
    if was_dialing or isinstance(reason, urllib3.exceptions.ClosedPoolError):
        return Fault.NOT_SENT
    if isinstance(error, requests.Timeout):
        return Fault.SILENT
    is_in_body = isinstance(reason, urllib3.exceptions.ReadTimeoutError)
    if is_in_body or isinstance(error, requests.exceptions.ChunkedEncodingError):
        return Fault.UNABLE
    return Fault.BROKEN


def _retries_reply(
    call: Call[_InstanceAdapter], request: requests.PreparedRequest, reply: requests.Response
) -> bool:
    text = f"{call.instance.address} answered with the status {reply.status_code}"
    fault, error = fault_of_status(reply.status_code), requests.HTTPError(text, response=reply)
    return call.retry(fault, error, lambda: fault is Fault.UNABLE and _is_repeatable(request))


def _is_repeatable(request: requests.PreparedRequest) -> bool:
    """Whether the request may be sent again. If its body is a file, this also rewinds it."""
    if (request.method or "").upper() not in IDEMPOTENT:
        return False
    if request.body is None or isinstance(request.body, str | bytes):
        return True
    try:
        requests.utils.rewind_body(request)
    except requests.exceptions.UnrewindableBodyError:
        return False
    return True
