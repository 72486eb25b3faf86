"""What only Consul does: health, and answers that must not be believed."""

import json
import mmap
import time
import weakref
from types import SimpleNamespace

import pytest

from discovery import ConfigError, Instance, RegistrationState, State
from discovery_backends.consul import queries
from discovery_backends.transport import body
from testbed.consul import Consul
from testbed.meddlers import ConsulMeddler
from tests.support.waiting import TTL, Recorder, eventually, reaches, throughout


def check(status, id="c", service="a"):
    return {"CheckID": id, "Name": id, "Status": status, "ServiceID": service}


def test_an_instance_is_a_node_and_an_id_and_may_use_its_nodes_address(consul, connect, name):
    consul.add_instance(name, "a", node=f"{name}-1")
    consul.add_instance(name, "a", node=f"{name}-2", Address="127.0.0.2", Meta={"k": "v"})
    assert dict(connect(consul).watch_service(name.upper()).snapshot()) == {
        f"{name}-1/a": Instance(name, "127.0.0.1", 80, id="a"),
        f"{name}-2/a": Instance(name, "127.0.0.2", 80, id="a", meta={"k": "v"}),
    }


@pytest.mark.parametrize(
    ("checks", "warning_weight", "expected"),
    [
        ([check("passing")], 2, (5, False)),
        ([check("warning")], 2, (2, False)),
        ([check("warning")], 0, (1, True)),
        ([check("critical")], 2, None),
        ([check("passing"), check("critical", "serfHealth", service="")], 2, None),
        ([check("critical", "_service_maintenance:a")], 2, (5, True)),
        ([check("critical", "_node_maintenance", service="")], 2, (5, True)),
        ([check("critical"), check("critical", "_service_maintenance:a")], 2, None),
    ],
)
def test_health_decides_weight_and_draining(
    consul, connect, name, checks, warning_weight, expected
):
    weights = {"Passing": 5, "Warning": warning_weight}
    consul.add_instance(name, "a", node=name, checks=checks, Weights=weights)
    found = [
        (i.weight, i.draining) for i in connect(consul).watch_service(name).snapshot().values()
    ]
    assert found == ([expected] if expected else [])


@pytest.mark.parametrize("lie", ["empty", "older", "error"])
def test_a_false_answer_to_a_blocking_query_never_reaches_a_listener(
    consul, keep, connect, name, lie
):
    consul.add_instance(name, f"{name}-a")
    older = consul.http("GET", f"/v1/health/service/{name}")
    consul.add_instance(name, f"{name}-b")
    proxy = keep(ConsulMeddler(consul.server))
    watcher = connect(proxy).watch_service(name)
    recorder, lies = Recorder(watcher), []

    def meddle(url, status, headers, body):
        if "index=" not in url or lies:
            return None
        lies.append(url)
        if lie == "empty":
            return 200, headers, b"[]"
        return (200, {"X-Consul-Index": "2"}, older) if lie == "older" else (500, headers, b"[]")

    proxy.meddle = meddle
    consul.add_instance(name, f"{name}-c")
    eventually(lambda: recorder.steps)
    assert lies
    assert [len(change.snapshot) for change in recorder.changes] == [2, 3]


def test_streamed_answers_that_are_numbered_differently_cause_no_resync(
    consul, keep, connect, name
):
    proxy = keep(ConsulMeddler(consul.server))

    def renumber(url, status, headers, body):
        if "index=" in url:
            headers["X-Consul-Index"] = str(int(headers["X-Consul-Index"]) + 1000)

    proxy.meddle = renumber
    watcher = connect(proxy).watch_service(name)
    watcher.wait_ready()
    consul.add_instance(name, name)
    reaches(watcher, {name})
    throughout(TTL * 1.2, lambda: watcher.status.state is State.LIVE)
    assert (watcher.status.resyncs, watcher.status.resumes) == (0, 0)


def test_a_server_that_never_blocks_is_not_spun_on(consul, keep, connect, name):
    consul.put(name, b"1")
    proxy = keep(ConsulMeddler(consul.server))
    forward = proxy._forward
    proxy._forward = lambda method, url, *rest: forward(method, url.replace("index=", "x="), *rest)
    watcher = connect(proxy).watch_prefix(name)
    watcher.wait_ready()
    throughout(1, lambda: sum("index=" in line for line in proxy.requests) < 50)


def test_a_short_ttl_gets_the_shortest_session_which_close_destroys(consul, connect, name):
    client = connect(consul, ttl=2)
    session = eventually(lambda: client.session.status.id)
    assert consul.query(f"/v1/session/info/{session}")[0]["TTL"] == "10s"
    client.close()
    assert not json.loads(consul.http("GET", f"/v1/session/info/{session}"))


@pytest.mark.parametrize("key", ["/a", "d//x", "a/../b", "..", "a/./b", "a\nb", "\udcff"])
def test_keys_that_consul_would_turn_into_others_are_refused(consul, connect, key):
    client = connect(consul)
    for use in (client.delete, client.watch_prefix, client.watch_service):
        with pytest.raises(ConfigError, match="cannot address"):
            use(key)
    with pytest.raises(ConfigError, match="cannot address"):
        client.put(key, b"1")


@pytest.mark.parametrize("status", [429, 503])
def test_an_endpoint_that_turns_everything_away_is_left(consul, keep, connect, name, status):
    proxy = keep(ConsulMeddler(consul.server))
    client = connect(f"{proxy.url},{consul.server.address}")
    watcher, registration = client.watch_service(name), client.register(Instance(name, "a", 80))
    registration.wait_ready()
    recorder = Recorder(watcher)
    proxy.meddle = lambda *reply: (status, {}, b"no healthy upstream")
    throughout(TTL * 1.2, lambda: registration.status.state is RegistrationState.VISIBLE)
    assert (watcher.status.endpoint, recorder.states) == (consul.server.address, [State.LIVE])


@pytest.mark.parametrize("status", [429, 503])
def test_a_rate_limit_on_reads_is_named_backed_off_from_and_costs_no_heartbeat(
    consul, keep, connect, name, status
):
    proxy = keep(ConsulMeddler(consul.server))
    client = connect(proxy)
    client.register(Instance(name, "a", 80)).wait_ready()
    proxy.meddle = lambda url, *reply: "/v1/agent/" not in url and (status, {}, b"rate limit")
    watcher, direct = client.watch_service(name), connect(consul).watch_service(name)
    assert "limits.request_limits" in str(eventually(lambda: watcher.status.last_error))
    throughout(TTL * 1.5, direct.snapshot)
    assert sum("/health/service/" in line for line in proxy.requests) <= 10


def test_audits_do_not_use_up_the_agents_connections(keep, connect):
    client = connect(keep(Consul(limits={"http_max_conns_per_client": 20})), audit_interval=0.5)
    watchers = [client.watch_prefix(f"k{n}/") for n in range(5)]
    throughout(4, lambda: not any(watcher.status.last_error for watcher in watchers))


def test_members_are_found_over_a_slow_link(consul, keep, connect):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda *reply: time.sleep(0.55)
    connect(proxy, ttl=10).watch_members().wait_ready(10)


def test_only_what_has_changed_is_decoded_again(consul, connect, name, monkeypatch):
    decoded, read_health = [], queries.read_health
    monkeypatch.setattr(queries, "read_health", lambda raw: decoded.append(1) or read_health(raw))
    for n in range(10):
        consul.add_instance(name, f"{name}-{n}")
    watcher = connect(consul).watch_service(name)
    watcher.wait_ready()
    consul.add_instance(name, f"{name}-10")
    reaches(watcher, {f"{name}-{n}" for n in range(11)})
    assert len(decoded) == 11


def test_a_long_reply_has_pages_of_its_own_that_are_not_kept(consul, connect, name, monkeypatch):
    made = []

    def mapped(*args, **options):
        made.append(weakref.ref(pages := mmap.mmap(*args, **options)))
        return pages

    monkeypatch.setattr(body, "mmap", SimpleNamespace(mmap=mapped, ACCESS_COPY=mmap.ACCESS_COPY))
    for id in "abcd":  # enough to outgrow the first pages
        notes = {"Notes": id * 400_000}
        consul.add_instance(name, id, node=name, checks=[check("passing", id, id) | notes])
    reaches(watcher := connect(consul).watch_service(name), set("abcd"))
    made.clear()
    consul.add_instance(name, "e", node=name)
    eventually(lambda: len(watcher.snapshot()) == 5)
    assert len(made) >= 2
    eventually(lambda: not any(pages() for pages in made), within=TTL)
