"""The transport for `httpx.AsyncClient`, under asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx

from discovery import AccessDenied, DiscoveryError, NoInstances, NotReady
from discovery.toolkit import PerProcess

from .._calls import Call, Fault, Route
from ._routing import INSTANCE_FAULTS, Connections, Routing, ServiceUnavailable


class _LoopConnections(Connections[httpx.AsyncHTTPTransport]):
    def __init__(self) -> None:
        self._retired: list[httpx.AsyncHTTPTransport] = []
        self._waits: dict[Route, asyncio.Task[None]] = {}
        super().__init__(lambda each: self._retired.append(each[0]))

    async def close_retired(self) -> None:
        while self._retired:
            await self._retired.pop().aclose()

    async def await_route(self, route: Route) -> None:
        """Wait for instances, as a synchronous call would, on one thread that all calls share."""
        if route not in self._waits:
            self._waits[route] = task = asyncio.create_task(asyncio.to_thread(_wait, route))
            task.add_done_callback(lambda task: self._waits.pop(route))
        await asyncio.shield(self._waits[route])


def _wait(route: Route) -> None:
    with contextlib.suppress(NoInstances, NotReady, AccessDenied):  # each call raises its own error
        route.tiers(None, None)


class AsyncServiceTransport(Routing[httpx.AsyncHTTPTransport], httpx.AsyncBaseTransport):
    """An `httpx.AsyncClient` transport that sends `http://NAME.service/` to an instance of NAME.

    It takes the same options as `ServiceTransport`, needs asyncio, and never blocks the event loop.
    Each event loop gets connections of its own, so one transport can serve several loops.
    """

    __module__ = "discovery.contrib.httpx"

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        connections = self._connections()
        service = self._router.service_of(host := request.url.host)
        if service is None:
            plain = self._plain_transport(connections, request.url)
            return await plain.handle_async_request(request)
        key = self._key(request) if self._key else None
        try:
            call = await self._call(connections, service, key)
        except DiscoveryError as error:
            raise ServiceUnavailable(str(error), request=request) from error
        try:
            while True:
                transport, outgoing = self._begin(call, request, host)
                await connections.close_retired()
                try:
                    response = await transport.handle_async_request(outgoing)
                except INSTANCE_FAULTS as error:
                    if self._retries_error(call, request, error):
                        continue
                    raise
                if not self._retries_reply(call, request, response):
                    break
                await response.aclose()
        except BaseException as error:
            call.finish(error)
            raise
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Body(response.stream, call, connections)
        return response

    async def aclose(self) -> None:
        """Close the running event loop's connections."""
        connections = self._connections()
        await connections.close_retired()
        for transport in connections.drain():
            await transport.aclose()

    def _set_up(self) -> None:
        self._by_loop: PerProcess[dict[asyncio.AbstractEventLoop, _LoopConnections]]
        self._by_loop = PerProcess(lambda parent: {})

    def _new_transport(self, options: Mapping[str, Any]) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(**options)

    def _connections(self) -> _LoopConnections:
        by_loop, loop = self._by_loop.get(), asyncio.get_running_loop()
        if loop not in by_loop:
            # Under WSGI, Django runs each async view in a new loop. Once a loop is closed, only
            # the garbage collector can close the connections that it has left open.
            for ended in [each for each in list(by_loop) if each.is_closed()]:
                by_loop.pop(ended, None)
            by_loop[loop] = _LoopConnections()
        return by_loop[loop]

    async def _call(
        self, connections: _LoopConnections, service: str, key: str | bytes | None
    ) -> Call[Any]:
        route, pool = self._router.route(service), connections.to_services[service]
        with contextlib.suppress(NoInstances, NotReady, AccessDenied):
            return Call(route, pool, key, timeout=0)
        await connections.await_route(route)
        return Call(route, pool, key, timeout=0)


class _Body(httpx.AsyncByteStream):
    """A response's body. The request counts as in flight until the body is closed."""

    def __init__(
        self, stream: httpx.AsyncByteStream, call: Call[Any], connections: _LoopConnections
    ) -> None:
        self._stream = stream
        self._call = call
        self._connections = connections

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for part in self._stream:
                yield part
        except INSTANCE_FAULTS as error:
            self._call.fail(Fault.UNABLE, error)
            raise
        except asyncio.CancelledError as error:
            self._call.attempt.cancel(error)
            raise

    async def aclose(self) -> None:
        self._call.succeed()  # unless it has ended otherwise
        try:
            await self._stream.aclose()
        finally:
            self._call.finish()
        await self._connections.close_retired()
