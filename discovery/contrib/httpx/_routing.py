"""The routing and retry decisions that the sync and async transports share. They add the I/O."""

import abc
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

from discovery import Balancer, Client, DiscoveryError, Instance

from .._calls import Call, Fault, OnAttempt, Options
from .._http import IDEMPOTENT, Naming, Router, fault_of_status, shallow_copy
from .._pool import Pools

T = TypeVar("T")

_FAULTS = {
    (httpx.ConnectError, httpx.ConnectTimeout): Fault.NOT_SENT,
    (httpx.NetworkError, httpx.RemoteProtocolError): Fault.BROKEN,
    (httpx.ReadTimeout, httpx.WriteTimeout): Fault.SILENT,
}
INSTANCE_FAULTS = tuple(kind for kinds in _FAULTS for kind in kinds)


class ServiceUnavailable(httpx.ConnectError, DiscoveryError):
    """There was no instance to send the request to. `__cause__` says why."""

    __module__ = "discovery.contrib.httpx"


class Connections(Generic[T]):
    """The httpx transports of one process, or of one event loop.

    Each instance has its own, because an httpx pool keeps few connections and searches them all.
    """

    def __init__(self, close: Callable[[tuple[T, httpx.URL]], object]) -> None:
        self.to_services: Pools[tuple[T, httpx.URL]] = Pools(close)
        """For each service, a pool of transports, each paired with its instance's origin URL."""
        self.by_proxy: dict[str | None, T] = {}
        """The transports for URLs that name no service, by the proxy that they use."""

    def drain(self) -> list[T]:
        """Empty the services' pools, and return every transport for the caller to close."""
        return [transport for transport, _ in self.to_services.drain()] + [*self.by_proxy.values()]


class Routing(abc.ABC, Generic[T]):
    def __init__(
        self,
        client: Client,
        *,
        suffix: str = ".service",
        balancers: Mapping[str, Balancer] | None = None,
        attempts: int = 3,
        key: Callable[[httpx.Request], str | bytes | None] | None = None,
        server_name: Callable[[Instance], str] | None = None,
        max_age: float | None = None,
        port: str | int | None = None,
        host_header: Callable[[Instance], str] | None = None,
        tls: Callable[[Instance], object] | None = None,
        on_attempt: OnAttempt | None = None,
        **transport_options: Any,
    ) -> None:
        options = Options.of(client, port, attempts, max_age, on_attempt)
        self._router = Router(client, suffix, balancers, options)
        self._key = key
        self._naming = Naming(server_name, host_header, tls)
        # Loading certificates is slow, so the instances' transports share one context.
        about_tls = {
            name: transport_options.pop(name)
            for name in ("verify", "cert")
            if name in transport_options
        }
        trust_env = transport_options.get("trust_env", True)
        context = httpx.create_ssl_context(trust_env=trust_env, **about_tls)
        self._options = {**transport_options, "verify": context}
        self._proxies = getproxies() if trust_env and not self._options.get("proxy") else {}
        self._new_transport(self._options)  # so that a bad option is refused now
        self._set_up()

    @abc.abstractmethod
    def _set_up(self) -> None: ...

    @abc.abstractmethod
    def _new_transport(self, options: Mapping[str, Any]) -> T: ...

    def _plain_transport(self, connections: Connections[T], url: httpx.URL) -> T:
        """Return the transport for an ordinary URL. httpx leaves the proxy variables to us."""
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass_environment(url.netloc.decode(), self._proxies):
            proxy = None
        elif "://" not in proxy:
            proxy = f"http://{proxy}"
        if proxy not in connections.by_proxy:
            options = {**self._options, "proxy": proxy} if proxy else self._options
            connections.by_proxy.setdefault(proxy, self._new_transport(options))
        return connections.by_proxy[proxy]

    def _begin(
        self, call: Call[tuple[T, httpx.URL]], request: httpx.Request, host: str
    ) -> tuple[T, httpx.Request]:
        """Start the next try. Return the transport to use, and the request to send with it."""
        call.begin()
        instance, url, naming = call.instance, request.url, self._naming
        scheme = naming.scheme(instance, url.scheme)
        name = naming.certified_name(instance, host)

        def connect() -> tuple[T, httpx.URL]:
            origin = httpx.URL(scheme=scheme, host=instance.host, port=call.port)
            return self._new_transport(self._options), origin

        transport, origin = call.connection((scheme, name), connect)
        outgoing = shallow_copy(request)
        outgoing.url = _at(origin, url)
        outgoing.extensions = {**request.extensions, "sni_hostname": name}
        if naming.host_header or "_" in host:
            netloc = url.netloc.decode()
            if request.headers.get("Host") == netloc:  # the application has not set its own
                outgoing.headers = request.headers.copy()
                outgoing.headers["Host"] = naming.host(instance, netloc)
        return transport, outgoing

    def _retries_error(self, call: Call[Any], request: httpx.Request, error: Exception) -> bool:
        with contextlib.suppress(RuntimeError):  # a transport's own errors have no request yet
            if isinstance(error, httpx.RequestError) and error.request:
                return False  # the error is from another call, which this request's body has made
        fault = next(fault for kinds, fault in _FAULTS.items() if isinstance(error, kinds))
        return call.retry(fault, error, lambda: _is_repeatable(request))

    def _retries_reply(
        self, call: Call[Any], request: httpx.Request, reply: httpx.Response
    ) -> bool:
        if (status := reply.status_code) >= 500:
            text = f"{call.instance.address} answered with the status {status}"
            error = httpx.HTTPStatusError(text, request=request, response=reply)
            fault = fault_of_status(status)
            if call.retry(fault, error, lambda: fault is Fault.UNABLE and _is_repeatable(request)):
                return True
        else:  # the caller may take any time to read the rest
            call.attempt.answered()
        if status != 200:
            self._naming.mend_redirect(reply.headers, request.url.netloc.decode())
        return False


def _is_repeatable(request: httpx.Request) -> bool:
    return request.method in IDEMPOTENT and isinstance(request.stream, httpx.ByteStream)


def _at(origin: httpx.URL, url: httpx.URL) -> httpx.URL:
    """A fast `origin.copy_with(raw_path=url.raw_path)`, which would take a fifth of a request."""
    moved, parts = object.__new__(httpx.URL), url._uri_reference  # noqa: SLF001
    moved._uri_reference = type(parts)(*origin._uri_reference[:4], *parts[4:])  # noqa: SLF001
    return moved
