"""Call services by name with `httpx`: `httpx.Client(transport=ServiceTransport(client))`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from discovery import Attempt, Balancer, Client, DiscoveryError, Instance
from discovery.toolkit import PerProcess

from ._extras import needing
from ._http import FAILING, Fault, Router, may_retry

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
        **transport_options: Any,
    ) -> None:
        self._router = Router(client, suffix, balancers, attempts, max_age)
        self._key = key
        self._server_name = server_name
        self._options = transport_options
        # httpx pools by address alone, so each name that a certificate must match has its own.
        self._transports: PerProcess[dict[str, httpx.HTTPTransport]] = PerProcess(lambda _: {})
        self._transport("")  # so that a bad option is refused now, and not at the first request

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        service = self._router.service_of(request.url.host)
        if service is None:
            return self._transport("").handle_request(request)
        try:
            balancer = self._router.balancer(service)
            tries = self._router.tries(balancer, self._key(request) if self._key else None)
        except DiscoveryError as error:
            raise ServiceUnavailable(str(error), request=request) from error

        def retry(fault: Fault) -> bool:
            in_memory = isinstance(request.stream, httpx.ByteStream)
            return may_retry(fault, request.method, lambda: in_memory)

        for number, (instance, last) in enumerate(tries):
            attempt = balancer.attempt(instance, retry=number > 0)
            try:
                response = self._send(request, instance)
            except BaseException as error:
                faulty = isinstance(error, _INSTANCE_FAULTS)
                if faulty:
                    attempt.fail()
                else:
                    attempt.cancel()
                fault = Fault.NOT_SENT if isinstance(error, _NOT_SENT) else Fault.MAYBE_SENT
                if last or not faulty or not retry(fault):
                    raise
                continue
            if response.status_code in FAILING:
                attempt.fail()
                if not last and retry(Fault.MAYBE_SENT):
                    response.close()
                    continue
            break
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _Body(response.stream, attempt)
        return response

    def close(self) -> None:
        for transport in list(self._transports.get().values()):
            transport.close()

    def _send(self, request: httpx.Request, instance: Instance) -> httpx.Response:
        name = self._server_name(instance) if self._server_name else request.url.host
        outgoing = httpx.Request(
            request.method,
            request.url.copy_with(host=instance.host, port=instance.port),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "sni_hostname": name},
        )
        secure = request.url.scheme == "https" and name != instance.host
        return self._transport(name if secure else "").handle_request(outgoing)

    def _transport(self, name: str) -> httpx.HTTPTransport:
        transports = self._transports.get()
        if name not in transports:
            transports.setdefault(name, httpx.HTTPTransport(**self._options))
        return transports[name]


class _Body(httpx.SyncByteStream):
    """A request is in flight until its reply has been read."""

    def __init__(self, stream: httpx.SyncByteStream, attempt: Attempt) -> None:
        self._stream = stream
        self._attempt = attempt

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except _INSTANCE_FAULTS:
            self._attempt.fail()
            raise

    def close(self) -> None:
        self._attempt.succeed()
        self._stream.close()
