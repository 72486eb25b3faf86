"""Call services by name with `requests`: `session(client).get("http://api.service/users")`."""

import ssl
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from discovery import Balancer, Client, DiscoveryError, Instance
from discovery.toolkit import PerProcess

from ._extras import needing
from ._http import FAILING, Fault, Router, may_retry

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
        timeout: float | tuple[float, float] = (3.05, 30.0),
        pool_maxsize: int = 10,
    ) -> None:
        super().__init__(pool_maxsize=pool_maxsize)
        self._router = Router(client, suffix, balancers, attempts, max_age)
        self._key = key
        self._server_name = server_name
        self._timeout = timeout
        self._pools: PerProcess[_Pools] = PerProcess(lambda inherited: _Pools(pool_maxsize))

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
        service = self._router.service_of(url.hostname or "")
        if service is None:
            return super().send(request, stream, timeout, verify, cert, proxies)
        try:
            balancer = self._router.balancer(service)
            tries = self._router.tries(balancer, self._key(request) if self._key else None)
        except DiscoveryError as error:
            raise ServiceUnavailable(error, request=request) from error
        outgoing, pools = request.copy(), self._pools.get()
        outgoing.headers.setdefault("Host", url.netloc.rpartition("@")[2])
        pools.prune(service, balancer)

        def retry(fault: Fault) -> bool:
            return may_retry(fault, request.method or "", lambda: _rewind(outgoing))

        for number, (instance, last) in enumerate(tries):
            name = self._server_name(instance) if self._server_name else url.hostname or ""
            adapter = pools.adapter(service, instance, name)
            attempt = balancer.attempt(instance, retry=number > 0)
            try:
                response = adapter.send(outgoing, stream, timeout or self._timeout, verify, cert)
                if not stream:
                    _ = response.content  # read here, so that a reply that breaks off is retried
            except _INSTANCE_FAULTS as error:
                attempt.fail()
                if last or not retry(_fault(error)):
                    raise
            else:
                if response.status_code not in FAILING:
                    attempt.succeed()
                    break
                attempt.fail()
                if last or not retry(Fault.MAYBE_SENT):
                    break
                response.close()
            finally:
                attempt.cancel()  # unless it has ended above
        response.request, response.connection = request, self
        return response

    def close(self) -> None:
        super().close()
        self._pools.get().close()


class _InstanceAdapter(HTTPAdapter):
    """Connects to one instance, whatever the URL's host, and checks its certificate for `name`."""

    def __init__(self, instance: Instance, name: str, maxsize: int) -> None:
        super().__init__(pool_maxsize=maxsize)
        self._instance = instance
        self._name = name

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        where, tls = super().build_connection_pool_key_attributes(request, verify, cert)
        names = {"server_hostname": self._name} if where["scheme"] == "https" else {}
        return {**where, "host": self._instance.host, "port": self._instance.port}, {**tls, **names}

    def close(self) -> None:
        pools = self.poolmanager.pools
        for pool in map(pools.get, pools.keys()):  # urllib3 leaves this to the garbage collector
            if pool:
                pool.close()
        super().close()


class _Pools:
    """One process's connections, which close when their instance leaves the service."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._lock = threading.Lock()
        self._adapters: dict[str, dict[tuple[str, str], _InstanceAdapter]] = {}
        self._pruned_for: dict[str, object] = {}

    def adapter(self, service: str, instance: Instance, name: str) -> _InstanceAdapter:
        with self._lock:
            adapters, key = self._adapters.setdefault(service, {}), (instance.address, name)
            if key not in adapters:
                adapters[key] = _InstanceAdapter(instance, name, self._maxsize)
            return adapters[key]

    def prune(self, service: str, balancer: Balancer) -> None:
        eligible = balancer.eligible
        if self._pruned_for.get(service) is not eligible:
            with self._lock:
                self._pruned_for[service] = eligible
                adapters = self._adapters.get(service, {})
                for key in [key for key in adapters if key[0] not in eligible]:
                    adapters.pop(key).close()  # a request that is under way keeps its connection

    def close(self) -> None:
        with self._lock:
            adapters, self._adapters = self._adapters, {}
        for of_service in adapters.values():
            for adapter in of_service.values():
                adapter.close()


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
