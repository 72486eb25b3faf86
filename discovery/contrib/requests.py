"""Call services by name with `requests`: `session(client).get("http://api.service/users")`."""

import ssl
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import SplitResult, urlsplit

from discovery import Balancer, Client, DiscoveryError, Instance

from ._calls import Call, Fault, Rules
from ._extras import needing
from ._http import FAILING, IDEMPOTENT, Naming, Router, shallow_copy

with needing("requests", is_extra=True):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter

__all__ = ["ServiceAdapter", "ServiceUnavailable", "session"]

_NOT_SENT = (
    urllib3.exceptions.ConnectTimeoutError,  # which includes a refused connection
    urllib3.exceptions.ClosedPoolError,
    ssl.SSLCertVerificationError,
)
_INSTANCE_FAULTS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)


class ServiceUnavailable(requests.ConnectionError, DiscoveryError):
    """There was no instance to send the request to. `__cause__` says why."""


def session(client: Client, **options: Any) -> requests.Session:
    """A session with a `ServiceAdapter`, which takes the options, for http and https."""
    made, adapter = requests.Session(), ServiceAdapter(client, **options)
    made.mount("http://", adapter)
    made.mount("https://", adapter)
    return made


class ServiceAdapter(HTTPAdapter):
    """Sends a URL whose host is a service's name plus `suffix` to one of its instances.

    Other URLs are sent as usual. The options are described in docs/http.md.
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
    ) -> None:
        super().__init__(pool_maxsize=pool_maxsize)
        rules = Rules.of(client, port, attempts, max_age)
        self._new_router: Callable[[], Router[_InstanceAdapter]]
        self._new_router = lambda: Router(client, suffix, balancers, rules)
        self._router = self._new_router()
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
        try:
            call = self._router.call(service, self._key(request) if self._key else None)
        except DiscoveryError as error:
            raise ServiceUnavailable(error, request=request) from error

        def repeatable() -> bool:
            return (request.method or "").upper() in IDEMPOTENT and _rewind(request)

        try:
            while True:
                adapter, outgoing = self._prepare(call, request, url, host)
                try:
                    response = adapter.send(
                        outgoing, stream, timeout or self._timeout, verify, cert
                    )
                    if not stream:  # read here, so that a reply that breaks off is retried
                        _ = response.content
                except _INSTANCE_FAULTS as error:
                    if call.retry(_fault(error), repeatable):
                        continue
                    raise
                if response.status_code not in FAILING or not call.retry(
                    Fault.MAYBE_SENT, repeatable
                ):
                    break
                response.close()
            call.attempt.succeed()  # unless it has just been counted as a failure
        finally:
            call.finish()
        self._naming.mend_redirect(response.headers, url.netloc.rpartition("@")[2])
        response.request, response.connection, response.url = request, self, request.url or ""
        return response

    def close(self) -> None:
        super().close()
        self._router.close()

    def __deepcopy__(self, memo: dict[int, object]) -> "ServiceAdapter":
        """The copy has the same client and balancers, and connections of its own."""
        twin = shallow_copy(self)
        vars(twin).update(_router=self._new_router())
        HTTPAdapter.__init__(twin, pool_maxsize=self._maxsize, max_retries=self.max_retries)
        return twin

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ServiceAdapter cannot be pickled: make one in each process")

    def _prepare(
        self,
        call: "Call[_InstanceAdapter]",
        request: requests.PreparedRequest,
        url: SplitResult,
        host: str,
    ) -> tuple["_InstanceAdapter", requests.PreparedRequest]:
        instance, outgoing = call.instance, shallow_copy(request)
        headers = outgoing.headers = request.headers.copy()
        names = dict(headers.lower_items())
        if "proxy-authorization" in names:  # a redirect adds it, for a proxy that is not used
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
    """Connects to one instance by one scheme, whatever the URL's host, and expects `name`."""

    def __init__(self, host: str, port: int, name: str, maxsize: int) -> None:
        super().__init__(pool_maxsize=maxsize)
        self._address = {"host": host, "port": port}
        self._name = name
        self._latest: tuple[object, Any] = None, None

    def get_connection_with_tls_context(
        self, request: requests.PreparedRequest, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        """Finding the pool anew would cost more than all of the routing does."""
        settings, pool = self._latest
        if settings != (verify, cert):
            pool = super().get_connection_with_tls_context(request, verify, proxies, cert)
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


def _fault(error: Exception) -> Fault:
    reason = error.args[0] if error.args else None
    if isinstance(reason, urllib3.exceptions.MaxRetryError):
        reason = reason.reason
    if isinstance(reason, urllib3.exceptions.SSLError) and reason.args:
        reason = reason.args[0]
    return Fault.NOT_SENT if isinstance(reason, _NOT_SENT) else Fault.MAYBE_SENT


def _rewind(request: requests.PreparedRequest) -> bool:
    if request.body is None or isinstance(request.body, str | bytes):
        return True
    try:
        requests.utils.rewind_body(request)
    except requests.exceptions.UnrewindableBodyError:
        return False
    return True
