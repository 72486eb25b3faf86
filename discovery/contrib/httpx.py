"""Call services by name with `httpx`: `httpx.Client(transport=ServiceTransport(client))`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

from discovery import Balancer, Client, DiscoveryError, Instance
from discovery.toolkit import PerProcess

from ._calls import Call, Fault, Rules
from ._extras import needing
from ._http import FAILING, IDEMPOTENT, Naming, Router, shallow_copy

with needing("httpx", is_extra=True):
    import httpx

__all__ = ["ServiceTransport", "ServiceUnavailable"]

_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout)
_INSTANCE_FAULTS = (
    httpx.NetworkError,
    httpx.RemoteProtocolError,
    httpx.ConnectTimeout,
    httpx.ReadTimeout,
    httpx.WriteTimeout,
)


class ServiceUnavailable(httpx.ConnectError, DiscoveryError):
    """There was no instance to send the request to. `__cause__` says why."""


class ServiceTransport(httpx.BaseTransport):
    """Sends a URL whose host is a service's name plus `suffix` to one of its instances.

    Other URLs are sent as usual. The options are described in docs/http.md. Any further ones,
    such as `verify=`, are those of `httpx.HTTPTransport`.
    """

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
        **transport_options: Any,
    ) -> None:
        rules = Rules.of(client, port, attempts, max_age)
        self._router: Router[_InstanceTransport] = Router(client, suffix, balancers, rules)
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
        self._others: PerProcess[dict[str | None, httpx.HTTPTransport]] = PerProcess(lambda _: {})
        self._other_transport(None)  # so that a bad option is refused now, and not at a request

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        service = self._router.service_of(host := request.url.host)
        if service is None:
            return self._other_transport(self._proxy_for(request.url)).handle_request(request)
        try:
            call = self._router.call(service, self._key(request) if self._key else None)
        except DiscoveryError as error:
            raise ServiceUnavailable(str(error), request=request) from error

        def repeatable() -> bool:
            return request.method in IDEMPOTENT and isinstance(request.stream, httpx.ByteStream)

        try:
            while True:
                try:
                    response = self._send(call, request, host)
                except _INSTANCE_FAULTS as error:
                    fault = Fault.NOT_SENT if isinstance(error, _NOT_SENT) else Fault.MAYBE_SENT
                    if call.retry(fault, repeatable):
                        continue
                    raise
                if response.status_code not in FAILING or not call.retry(
                    Fault.MAYBE_SENT, repeatable
                ):
                    break
                response.close()
        except BaseException:
            call.finish()
            raise
        if "_" in host:
            self._naming.mend_redirect(response.headers, request.url.netloc.decode())
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _Body(response.stream, call)
        return response

    def close(self) -> None:
        self._router.close()
        for transport in list(self._others.get().values()):
            transport.close()

    def _send(
        self, call: "Call[_InstanceTransport]", request: httpx.Request, host: str
    ) -> httpx.Response:
        instance, url, naming = call.instance, request.url, self._naming
        scheme = naming.scheme(instance, url.scheme)
        name = naming.certified_name(instance, host)
        transport = call.connection(
            (scheme, name),
            lambda: _InstanceTransport(scheme, instance.host, call.port, self._options),
        )
        outgoing = shallow_copy(request)
        outgoing.url = transport.origin
        outgoing.extensions = {**request.extensions, "sni_hostname": name}
        if self._options.get("proxy"):  # it is sent the whole URL
            outgoing.url = transport.origin.copy_with(raw_path=url.raw_path)
        else:  # making a URL would cost a fifth of the request
            outgoing.extensions.setdefault("target", url.raw_path)
        if naming.host_header or "_" in host:
            netloc = url.netloc.decode()
            if request.headers.get("Host") == netloc:  # and not the application's own
                outgoing.headers = request.headers.copy()
                outgoing.headers["Host"] = naming.host(instance, netloc)
        return transport.handle_request(outgoing)

    def _proxy_for(self, url: httpx.URL) -> str | None:
        """An `httpx.Client` leaves the proxy variables to a transport that it is given."""
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass_environment(url.netloc.decode(), self._proxies):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _other_transport(self, proxy: str | None) -> httpx.HTTPTransport:
        transports = self._others.get()
        if proxy not in transports:
            options = {**self._options, "proxy": proxy} if proxy else self._options
            transports.setdefault(proxy, httpx.HTTPTransport(**options))
        return transports[proxy]


class _InstanceTransport(httpx.HTTPTransport):
    """Each instance has its own, since one pool keeps few connections and searches all of them."""

    def __init__(self, scheme: str, host: str, port: int, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self.origin = httpx.URL(scheme=scheme, host=host, port=port)


class _Body(httpx.SyncByteStream):
    """A request is in flight until its reply has been read."""

    def __init__(self, stream: httpx.SyncByteStream, call: Call[_InstanceTransport]) -> None:
        self._stream = stream
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except _INSTANCE_FAULTS:
            self._call.attempt.fail()
            raise

    def close(self) -> None:
        self._call.attempt.succeed()
        try:
            self._stream.close()
        finally:
            self._call.finish()
