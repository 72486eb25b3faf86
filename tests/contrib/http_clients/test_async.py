"""What is particular to the transport for `httpx.AsyncClient`."""

import asyncio
import gc
import threading

import httpx
import pytest

from discovery import NotReady
from discovery.contrib.httpx import AsyncServiceTransport, ServiceUnavailable
from tests.support.upstreams import URL, Upstream
from tests.support.waiting import eventually


@pytest.mark.parametrize("comes", [True, False])
def test_the_loop_runs_while_calls_wait_for_the_first_sync(single, connect, keep, comes):
    async def main():
        async with httpx.AsyncClient(transport=AsyncServiceTransport(client)) as http:
            calls = [asyncio.create_task(http.get(URL)) for _ in range(50)]
            for _ in range(20):
                await asyncio.sleep(0.01)
            assert not any(call.done() for call in calls)  # a blocked loop gets here only after
            assert sum(each.name.startswith("asyncio") for each in threading.enumerate()) == 1
            calls.pop().cancel()
            if comes:
                process.thaw()
            return await asyncio.gather(*calls, return_exceptions=True)

    single.add_instance("api", "a", keep(Upstream()).port)
    client = connect(single, ttl=30, ready_timeout=30 if comes else 3)
    (process := single.server).freeze()
    outcomes = asyncio.run(main())
    if comes:
        assert {each.status_code for each in outcomes} == {200}
    else:
        assert {(type(e), type(e.__cause__)) for e in outcomes} == {(ServiceUnavailable, NotReady)}


def test_a_cancelled_call_is_reported_and_stays_in_flight_no_longer(upstream, client):
    async def main():
        transport = AsyncServiceTransport(client, on_attempt=reports.append)
        async with httpx.AsyncClient(transport=transport) as http:
            call = asyncio.create_task(http.get(URL))
            while not server.requests:
                await asyncio.sleep(0.01)
            call.cancel()
            await asyncio.wait([call])

    server, reports = upstream("hang"), []
    asyncio.run(main())
    assert [(each.ok, type(each.error)) for each in reports] == [(None, asyncio.CancelledError)]
    assert [(s.in_flight, s.failures) for s in client.watch_service("api").balancer.explain()] == [
        (0, 0)
    ]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_client_serves_a_new_loop_for_each_view_as_django_under_wsgi_has(upstream, client):
    server, http = upstream(), httpx.AsyncClient(transport=AsyncServiceTransport(client))
    assert {asyncio.run(http.post(URL)).status_code for _ in range(10)} == {200}
    asyncio.run(http.aclose())
    gc.collect()
    eventually(lambda: server.connections == 0)
