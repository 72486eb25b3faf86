import asyncio
import contextlib
import ssl

import httpx
import pytest

from discovery import Balancer
from discovery.contrib.httpx import AsyncServiceTransport, ServiceTransport
from discovery.contrib.requests import session
from tests.support.upstreams import URL, Upstream, reserve_port


class Blocking:
    """An `httpx.AsyncClient` with a loop of its own, which runs during each call."""

    def __init__(self, **options):
        self._loop, self._http = asyncio.new_event_loop(), httpx.AsyncClient(**options)

    def request(self, method, url, content=None, **more):
        async def parts():
            for part in content:
                yield part

        body = content if isinstance(content, bytes | None) else parts()
        return self._loop.run_until_complete(self._http.request(method, url, content=body, **more))

    def close(self):
        self._loop.run_until_complete(self._http.aclose())
        self._loop.run_until_complete(self._loop.shutdown_default_executor())
        self._loop.close()


@pytest.fixture(params=["requests", "httpx", "async"])
def library(request):
    return request.param


@pytest.fixture
def client(discovery_registry):
    return discovery_registry.client()


@pytest.fixture
def caller(library, client, keep, tmp_path):
    """Makes a `call(method, url, body, ...)` that goes through a session with these options."""

    def make(authority=None, **options):
        verify = True
        if library == "requests":
            http = keep(session(client, **options))
            if authority:
                authority.cert_pem.write_to_path(verify := str(tmp_path / "ca.pem"))
            return lambda method="GET", url=URL, body=None, **more: http.request(
                method, url, data=body, verify=verify, **more
            )
        if authority:
            authority.configure_trust(verify := ssl.create_default_context())
        kind, transport = {
            "httpx": (httpx.Client, ServiceTransport),
            "async": (Blocking, AsyncServiceTransport),
        }[library]
        http = kind(transport=transport(client, verify=verify, **options), follow_redirects=True)
        keep(contextlib.closing(http))
        return lambda method="GET", url=URL, body=None, **more: http.request(
            method, url, content=body, **more
        )

    return make


@pytest.fixture
def upstream(discovery_registry, keep):
    def start(behaviour=200, certificate=None, service="api", **fields):
        if behaviour == "refuse":
            return discovery_registry.add(service, f"127.0.0.1:{reserve_port(keep)}", **fields)
        server = keep(Upstream(behaviour, certificate))
        server.instance = discovery_registry.add(service, server.address, **fields)
        return server

    return start


@pytest.fixture
def bad_then_good(upstream, caller, client):
    """The first try goes to an instance that misbehaves."""

    def start(behaviour, **options):
        bad, good = upstream(behaviour, meta={"zone": "here"}), upstream()
        balancers = {"api": Balancer(client.watch_service("api"), zone="here")}
        return bad, good, caller(balancers=balancers, **options)

    return start
