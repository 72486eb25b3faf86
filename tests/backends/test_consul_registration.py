"""On Consul a record lives on one agent, which may not be telling the catalog."""

import pytest

from discovery import ConfigError, Instance, NotReady
from discovery import RegistrationState as Is
from testbed.cable import Cable
from testbed.consul import Consul
from tests.support.proxies import ConsulMeddler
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
        ({"host": "0.0.0.0"}, "others can dial"),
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
