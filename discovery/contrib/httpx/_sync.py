"""The transport for `httpx.Client`."""

from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from discovery import DiscoveryError
from discovery.toolkit import PerProcess

from .._calls import Call, Fault
from ._routing import INSTANCE_FAULTS, Connections, Routing, ServiceUnavailable


class ServiceTransport(Routing[httpx.HTTPTransport], httpx.BaseTransport):
    """An `httpx.Client` transport that sends `http://NAME.service/` to an instance of NAME.

    `suffix` is the ending that marks a host as a service, and other URLs are sent as usual. When it
    is safe, a failed request is retried on another instance, up to `attempts` tries in all. The
    other options are described in docs/http.md. Any further ones, such as `verify=`, are passed to
    `httpx.HTTPTransport`.
    """

    __module__ = "discovery.contrib.httpx"

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        connections = self._connections.get()
        service = self._router.service_of(host := request.url.host)
        if service is None:
            return self._plain_transport(connections, request.url).handle_request(request)
        key = self._key(request) if self._key else None
        try:
            call = Call(self._router.route(service), connections.to_services[service], key)
        except DiscoveryError as error:
            raise ServiceUnavailable(str(error), request=request) from error
        try:
            while True:
                transport, outgoing = self._begin(call, request, host)
                try:
                    response = transport.handle_request(outgoing)
                except INSTANCE_FAULTS as error:
                    if self._retries_error(call, request, error):
                        continue
                    raise
                if not self._retries_reply(call, request, response):
                    break
                response.close()
        except BaseException as error:
            call.finish(error)
            raise
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _Body(response.stream, call)
        return response

    def close(self) -> None:
        for transport in self._connections.get().drain():
            transport.close()

    def _set_up(self) -> None:
        self._connections: PerProcess[Connections[httpx.HTTPTransport]]
        self._connections = PerProcess(lambda parent: Connections(lambda each: each[0].close()))

    def _new_transport(self, options: Mapping[str, Any]) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(**options)


class _Body(httpx.SyncByteStream):
    """A response's body. The request counts as in flight until the body is closed."""

    def __init__(self, stream: httpx.SyncByteStream, call: Call[Any]) -> None:
        self._stream = stream
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except INSTANCE_FAULTS as error:
            self._call.fail(Fault.UNABLE, error)
            raise

    def close(self) -> None:
        self._call.succeed()  # unless it has been counted as a failure
        try:
            self._stream.close()
        finally:
            self._call.finish()
