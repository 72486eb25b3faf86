"""On Consul a record lives on one agent, which may not be telling the catalog."""

import contextlib
import itertools
import re

import pytest

from discovery import Check, ConfigError, Instance, NotReady
from discovery import RegistrationState as Is
from discovery.backend import Record
from discovery_backends.consul.services import check_id, own_meta, service_id
from testbed.cable import Cable
from testbed.consul import Consul
from testbed.meddlers import ConsulMeddler
from tests.support.commands import run
from tests.support.waiting import TTL, Recorder, becomes, crash, eventually, reaches, throughout

WEB = Instance("web", "127.0.0.1", 80, id="a")


def test_format_version_1_is_written_and_read(consul, connect, name):
    instance = Instance(name, "::1", 80, id="a/b", tags=["t"], meta={"k": "v"}, weight=3)
    registration = connect(consul).registrar(name).register(instance)
    registration.drain()
    registration.wait_ready()
    (entry,) = consul.query(f"/v1/health/service/{name}")
    assert int(entry["Service"]["Meta"].pop("discovery_incarnation")) > 0
    version_1 = {
        "ID": f"{name}:a%2Fb",
        "Address": "::1",
        "Tags": ["t"],
        "Weights": {"Passing": 3, "Warning": 3},
        "Meta": {
            "k": "v",
            "discovery_v": "1",
            "discovery_owner": name,
            "discovery_draining": "true",
        },
    }
    assert {field: entry["Service"][field] for field in version_1} == version_1
    assert consul.query(f"/v1/health/service/{name}?passing") == []  # so DNS avoids it too

    registration.close()
    version_1["Meta"]["discovery_incarnation"] = "17"
    consul.add_instance(name, version_1["ID"], **version_1)
    drained = Instance(
        name, "::1", 80, id="a/b", tags=["t"], meta={"k": "v"}, weight=3, draining=True
    )
    assert dict(connect(consul).watch_service(name).snapshot()) == {"a/b": drained}


def test_two_services_on_one_address_do_not_collide(consul, connect, name):
    client = connect(consul)
    for each in (name, name + "-metrics"):
        client.register(Instance(each, "127.0.0.1", 80)).wait_ready()
    assert len(client.watch_service(name).snapshot()) == 1


def test_an_operators_maintenance_mode_outlasts_heartbeats_and_updates(consul, connect, name):
    client = connect(consul)
    registration = client.register(Instance(name, "127.0.0.1", 80, id="a"))
    registration.wait_ready()
    consul.http("PUT", f"/v1/agent/service/maintenance/{name}:a?enable=true")
    registration.update(tags=["v2"])
    registration.wait_ready()
    watcher = client.watch_service(name)
    throughout(TTL / 2, lambda: watcher.snapshot()["a"].draining)


@pytest.mark.parametrize("loss", ["catalog entry", "check", "check's status"])
def test_what_is_lost_behind_its_back_returns_within_ttl(consul, connect, name, loss):
    connect(consul).register(Instance(name, "127.0.0.1", 80, id="a")).wait_ready()
    if loss == "catalog entry":
        body = {"Node": consul.server.name, "ServiceID": f"{name}:a"}
        consul.http("PUT", "/v1/catalog/deregister", body)
    else:
        verb = "deregister" if loss == "check" else "fail"
        consul.http("PUT", f"/v1/agent/check/{verb}/service:{name}:a")

    def whole():
        entries = consul.query(f"/v1/health/service/{name}")
        return [[check["Status"] for check in e["Checks"]] for e in entries] == [["passing"] * 2]

    eventually(whole, within=TTL)


def test_an_agent_without_servers_does_not_count_as_visible(keep, connect):
    cluster = keep(Consul(3))
    agent, *others = cluster.servers
    client = connect(cluster.url_of(agent))
    early = client.register(WEB)
    early.wait_ready()
    for server in others:
        server.kill()
    becomes(early, Is.PENDING, within=TTL)
    assert "web:a" in cluster.query("/v1/agent/services", agent)  # though the agent holds it
    late = client.register(Instance("web", "127.0.0.1", 81))
    with pytest.raises(NotReady):
        late.wait_ready(TTL)
    cluster.start()
    for registration in (early, late):
        registration.wait_ready(30)


@pytest.mark.parametrize("fault", ["cut off", "killed"])
def test_moving_to_another_agent_leaves_no_duplicate(keep, connect, fault, monkeypatch):
    monkeypatch.setenv("CONSUL_HTTP_TOKEN", "py-consul-must-not-put-this-into-a-body")
    cluster = keep(Consul(3))
    first, second = cluster.followers()
    cable = keep(Cable("consul", first))
    registration = connect(f"{cable.url},{second.address}").register(WEB)
    registration.wait_ready()
    watcher = connect(cluster.url_of(second)).watch_service("web")
    recorder = Recorder(watcher)

    def nodes():
        return [e["Node"]["Node"] for e in cluster.query("/v1/health/service/web?passing", second)]

    cable.cut() if fault == "cut off" else first.kill()
    eventually(lambda: nodes() == [second.name], within=TTL * 0.7)  # before the old copy expires
    cable.mend()
    cluster.start()
    eventually(lambda: cluster.query("/v1/agent/services", first) == {})
    eventually(lambda: len(cluster.query("/v1/catalog/service/web")) == 1)
    assert recorder.steps == []
    registration.close()
    reaches(watcher, {}, within=TTL / 3)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"meta": {"a.b": "1"}}, "meta key 'a.b'"),
        ({"meta": {"consul-x": "1"}}, "meta key"),
        ({"meta": {"discovery_v": "2"}}, "meta key"),
        ({"meta": {"k": "é" * 257}}, "512 bytes"),
        ({"meta": {f"k{n}": "" for n in range(61)}}, "60 meta"),
    ],
)
def test_what_consul_cannot_store_is_refused_at_once(consul, connect, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        connect(consul).register(Instance(**{"name": "web", "host": "a", "port": 80, **fields}))


def test_the_largest_meta_fits(consul, connect, name):
    meta = {f"{n:0128}": "é" * 256 for n in range(60)}
    instance = Instance(name, "127.0.0.1", 80, meta=meta, draining=True)
    connect(consul).registrar(name).register(instance).wait_ready()
    assert list(connect(consul).watch_service(name).snapshot().values()) == [instance]


def test_a_registrar_inherits_from_the_agent_that_its_predecessor_had_moved_to(keep, connect):
    cluster = keep(Consul(3))
    first, second, _ = cluster.servers
    predecessor = connect(cluster.url_of(second))
    predecessor.registrar("node-7").register(WEB).wait_ready()
    recorder = Recorder(connect(cluster).watch_service("web"))
    crash(predecessor)
    connect(cluster.url_of(first, second)).registrar("node-7")
    throughout(TTL + 1, lambda: recorder.steps == [])
    assert [entry["Node"] for entry in cluster.query("/v1/catalog/service/web")] == [first.name]


def test_a_silent_agent_that_was_left_does_not_hold_up_a_close(keep, connect):
    cluster = keep(Consul(3))
    first, second = cluster.followers()
    cable = keep(Cable("consul", first))
    client = connect(f"{cable.url},{second.address}", ttl=6)
    client.register(WEB).wait_ready()
    cable.swallow()
    eventually(lambda: cluster.query("/v1/agent/services", second))
    accepted = cable.accepted
    eventually(lambda: cable.accepted > accepted)  # it is trying to tidy up there
    client.close()
    assert cluster.query("/v1/agent/services", second) == {}


def test_a_catalog_that_hides_a_record_does_not_make_it_flap(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda url, status, headers, body: (
        "catalog/node/" in url and (200, headers, b"{}")
    )
    registration = connect(proxy, ttl=2).register(Instance(name, "127.0.0.1", 80))
    throughout(3, lambda: sum("deregister" in line for line in proxy.requests) <= 1)
    eventually(lambda: consul.query(f"/v1/health/service/{name}?passing"))
    assert registration.status.state is Is.PENDING  # the agent's word is not enough


@pytest.mark.parametrize("event", ["its check flaps", "it drains and undrains"])
@pytest.mark.parametrize("reason", ["", "draining", "disk"])
def test_only_an_operator_ends_the_maintenance_that_an_operator_set(
    consul, connect, name, event, reason
):
    client, healthy = connect(consul), [True]
    check = Check(lambda: healthy[0], interval=0.02)
    registration = client.register(Instance(name, "127.0.0.1", 80, id="a"), check)
    registration.wait_ready()
    switch = f"/v1/agent/service/maintenance/{name}:a"
    consul.http("PUT", f"{switch}?enable=true&reason={reason}")
    recorder = Recorder(watcher := connect(consul).watch_service(name))
    if event == "its check flaps":
        healthy[0] = False
        reaches(watcher, {})
        healthy[0] = True
    else:
        registration.drain()
        registration.wait_ready()
        registration.update(draining=False)
    registration.wait_ready()
    reaches(watcher, {"a"})
    throughout(TTL / 3, lambda: watcher.snapshot()["a"].draining)
    assert all(each.draining for change in recorder.changes for each in change.snapshot.values())
    consul.http("PUT", f"{switch}?enable=false")
    eventually(lambda: not watcher.snapshot()["a"].draining)
    throughout(TTL / 3, lambda: not watcher.snapshot()["a"].draining)


def test_of_two_hosts_with_one_id_only_the_one_that_watchers_see_is_visible(keep, connect):
    cluster = keep(Consul(3))
    older, newer = (
        connect(cluster.url_of(server)).register(Instance("web", host, 80, id="web"))
        for server, host in zip(cluster.servers, ["10.0.0.1", "10.0.0.2"], strict=False)
    )
    newer.wait_ready()
    becomes(older, Is.SUPERSEDED, within=TTL)
    watcher = connect(cluster).watch_service("web")
    assert (watcher.select().host, newer.status.state) == ("10.0.0.2", Is.VISIBLE)
    newer.close()
    becomes(older, Is.VISIBLE, within=TTL)
    assert watcher.select().host == "10.0.0.1"


def test_behind_one_address_for_several_agents_a_close_removes_every_copy(keep, connect):
    cluster = keep(Consul(3))
    balancer = keep(ConsulMeddler(cluster.server))
    client = connect(balancer, ttl=10)
    registration = client.register(WEB)
    for count, server in enumerate(cluster.servers, 1):
        balancer.ports = itertools.repeat(server.port)
        balancer.drop_connections()
        registration.update(weight=count)
        eventually(lambda n=count: len(cluster.query("/v1/health/service/web?passing")) == n)
    balancer.ports = itertools.cycle(server.port for server in cluster.servers)
    balancer.requests_per_connection = 1
    balancer.drop_connections()

    def copies():
        found = cluster.query("/v1/health/service/web?consistent")
        return {(each["Node"]["Node"], each["Service"]["CreateIndex"]) for each in found}

    before = copies()
    client.close()
    # An agent that the close did not reach may list its copy anew, and a young one soon does.
    assert len(before) == 3 and not before & copies()


def test_a_session_takes_the_servers_minimum_ttl(keep, connect):
    consul = keep(Consul(session_ttl_min="1m30s"))
    client = connect(consul)
    session = eventually(lambda: client.session.status.id, within=TTL)
    assert consul.query(f"/v1/session/info/{session}")[0]["TTL"] == "90s"


def test_many_copies_leave_the_catalog_without_the_right_to_a_transaction(keep, connect):
    consul = keep(Consul.secured())
    token = consul.token('service "web" { policy = "write" } node_prefix "" { policy = "read" }')
    backend = connect(consul, token=token).backend
    records = [Record(Instance("web", "127.0.0.1", port), 1) for port in (1, 2, 3)]
    for record in records:
        fields = {"Address": "127.0.0.1", "Meta": own_meta(record)}
        consul.add_instance("web", service_id(record.key), record.instance.port, **fields)
    with contextlib.closing(backend.connect(backend.endpoints[0])) as connection:
        connection.evict_many(records, everywhere=True)
    assert consul.query("/v1/catalog/service/web") == []


def fail_once(proxy, part):
    """The next request with this in its URL gets a 502, and does not reach the agent."""
    forward = proxy._forward

    def failing(method, url, *rest):
        if part not in url:
            return forward(method, url, *rest)
        proxy._forward = forward
        return 502, {}, b"bad gateway"

    proxy._forward = failing
    return lambda: proxy._forward is not failing


def heartbeat_notes(consul, name):
    return consul.query("/v1/agent/checks").get(check_id((name, "a")), {}).get("Notes", "")


def test_one_failed_request_does_not_drain_an_instance_for_good(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    registration = connect(proxy).register(Instance(name, "127.0.0.1", 80, id="a", draining=True))
    registration.wait_ready()
    watcher, failed = connect(consul).watch_service(name), fail_once(proxy, "check/deregister")
    registration.update(draining=False)
    eventually(lambda: failed() and not watcher.snapshot()["a"].draining, within=TTL)


def test_one_failed_request_does_not_end_an_operators_maintenance(consul, keep, connect, name):
    proxy, healthy = keep(ConsulMeddler(consul.server)), [True]
    check = Check(lambda: healthy[0], interval=0.02)
    connect(proxy).register(Instance(name, "127.0.0.1", 80, id="a"), check).wait_ready()
    consul.http("PUT", f"/v1/agent/service/maintenance/{name}:a?enable=true")
    recorder = Recorder(watcher := connect(consul).watch_service(name))
    healthy[0] = False
    reaches(watcher, {})
    eventually(lambda: re.search("drained.*fails", heartbeat_notes(consul, name)))  # the last write
    failed = fail_once(proxy, "enable=true")
    consul.remove_registered(name, "a")  # which ends its maintenance
    healthy[0] = True
    reaches(watcher, {"a"})
    assert failed()
    assert all(each.draining for change in recorder.changes for each in change.snapshot.values())


def test_a_failing_instance_is_undrained_on_an_agent_that_discards_output(keep, connect):
    consul = keep(Consul(discard_check_output=True))
    connect(consul).register(Instance("web", "127.0.0.1", 80, id="a"), check=lambda: False)
    eventually(lambda: "fails" in heartbeat_notes(consul, "web"))
    consul.http("PUT", "/v1/agent/service/maintenance/web:a?enable=true")
    eventually(lambda: re.search("drained.*fails", heartbeat_notes(consul, "web")))
    # Until that write is over, such an agent's undrain looks like a removal, and the drain is kept.
    throughout(0.5, lambda: "drained" in heartbeat_notes(consul, "web"))
    consul.http("PUT", "/v1/agent/service/maintenance/web:a?enable=false")
    eventually(lambda: "drained" not in heartbeat_notes(consul, "web"))


def test_a_check_that_is_lost_at_once_is_reported_and_retried_slowly(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda url, *reply: "/check/pass/" in url and (404, {}, b"")
    registration = connect(proxy).register(Instance(name, "127.0.0.1", 80))
    throughout(1.5, lambda: sum("service/register" in line for line in proxy.requests) < 12)
    assert "has lost" in str(registration.status.last_error)


def test_a_newer_registrars_withdrawal_spares_the_older_ones_copy(keep, connect):
    cluster = keep(Consul(3))
    registrars = []
    for server in cluster.servers[:2]:
        registrars.append(connect(cluster.url_of(server)).registrar("node-7"))
        registrars[-1].register(WEB).wait_ready()
    recorder = Recorder(connect(cluster).watch_service("web"))
    registrars[1].close()
    throughout(1, lambda: recorder.steps == [])


@pytest.mark.parametrize("write", ["an update", "its own draining ends", "its check fails"])
def test_a_drain_outlasts_a_removal_just_before_its_owner_writes(
    consul, keep, connect, name, write
):
    proxy, healthy = keep(ConsulMeddler(consul.server)), [True]
    instance = Instance(name, "127.0.0.1", 80, id="a", draining="own" in write)
    registration = connect(proxy).register(instance, Check(lambda: healthy[0], interval=0.02))
    registration.wait_ready()
    assert run("drain", name, "a", "--reason=disk", f"--url={consul.url}").returncode == 0
    reaches(watcher := connect(consul).watch_service(name), {"a"})
    recorder, forward, removals = Recorder(watcher), proxy._forward, []

    def removing(method, url, *rest):
        if "service/register" in url and len(removals) < 1 + ("fails" in write):
            removals.append(consul.remove_registered(name, "a"))
        return forward(method, url, *rest)

    proxy._forward = removing
    if "fails" in write:  # which takes two writes, and each meets a removal
        healthy[0] = False
        eventually(lambda: "fails" in heartbeat_notes(consul, name))
        healthy[0] = True
    else:
        registration.update(weight=2, draining=False)
    eventually(lambda: removals)
    registration.wait_ready()
    reaches(watcher, {"a"})
    throughout(TTL / 2, lambda: registration.instance.draining)
    assert all(each.draining for change in recorder.changes for each in change.snapshot.values())


@pytest.mark.parametrize("reason", ["disk", "draining"])
def test_maintenance_that_begins_while_an_instance_drains_itself_outlasts_that(
    consul, connect, name, reason
):
    registration = connect(consul).register(Instance(name, "127.0.0.1", 80, id="a", draining=True))
    registration.wait_ready()
    switch = f"/v1/agent/service/maintenance/{name}:a"
    consul.http("PUT", f"{switch}?enable=true&reason={reason}")
    registration.update(draining=False)
    registration.wait_ready()
    watcher = connect(consul).watch_service(name)
    throughout(TTL / 3, lambda: watcher.snapshot()["a"].draining)
    consul.http("PUT", f"{switch}?enable=false")
    eventually(lambda: consul.query(f"/v1/health/service/{name}?passing"))


@pytest.mark.parametrize("draining", [False, True])
def test_a_record_that_an_earlier_release_left_draining_is_taken_over(
    consul, connect, name, draining
):
    old = Record(Instance(name, "127.0.0.1", 80, id="a", draining=True), 1)
    notes = "Renewed by the process that registered it."
    check = {"CheckID": check_id(old.key), "TTL": "1m", "Status": "passing", "Notes": notes}
    service = {"ID": f"{name}:a", "Name": name, "Address": "127.0.0.1", "Port": 80}
    consul.http(
        "PUT", "/v1/agent/service/register", service | {"Check": check, "Meta": own_meta(old)}
    )
    consul.http("PUT", f"/v1/agent/service/maintenance/{name}:a?enable=true&reason=draining")
    new = connect(consul).register(Instance(name, "127.0.0.1", 80, id="a", draining=draining))
    new.wait_ready()
    assert bool(consul.query(f"/v1/health/service/{name}?passing")) is not draining
    new.update(draining=False)
    eventually(lambda: consul.query(f"/v1/health/service/{name}?passing"), within=TTL)


def test_a_draining_check_that_was_left_behind_is_removed(consul, connect, name):
    connect(consul).register(Instance(name, "127.0.0.1", 80, id="a")).wait_ready()
    check = {"ID": f"_service_maintenance:{name}:a/draining", "ServiceID": f"{name}:a"}
    consul.http("PUT", "/v1/agent/check/register", check | {"Name": "left", "TTL": "1h"})
    eventually(lambda: check["ID"] not in consul.query("/v1/agent/checks"), within=TTL)
