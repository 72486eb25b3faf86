"""Why is nothing reaching it? `services`, `list --all`, `drain` and `undrain`."""

import json
import threading

import pytest
from click.testing import CliRunner
from etcd3 import etcdrpc

from discovery import AccessDenied, Check, Instance, _cli
from discovery import RegistrationState as Is
from discovery.backend import Record, encode_record
from discovery_backends.consul import agent
from discovery_backends.consul.services import own_meta
from discovery_backends.etcd import pages
from testbed.cable import CountingCable
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import invoke
from tests.support.registries import File
from tests.support.waiting import TTL, Recorder, becomes, crash, eventually, reaches, throughout


def lines(registry, *arguments):
    result = invoke(*arguments, "--json", f"--url={registry.url}")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def refusal(url, *arguments):
    result = invoke(*arguments, f"--url={url}")
    assert result.returncode == 1, result.stdout
    return result.stderr


def flaky(reason="the disk is full"):
    """A check, and the event that makes it fail."""
    sick = threading.Event()

    def probe():
        if sick.is_set():
            raise OSError(reason)
        return True

    return Check(probe, interval=0.02), sick


def test_each_record_is_counted_and_listed_with_its_reason(real, connect, name):
    client, (check, sick) = connect(real), flaky("disk \x1b[2J full")
    for id in ("serving", "drained", "leaving", "sick"):
        instance = Instance(name, "h", 80, id=id, draining=id == "leaving")
        last = client.register(instance, check if id == "sick" else None)
        last.wait_ready()
    sick.set()
    if real.kind == "etcd":
        real.put(f"/services/{name}/bad", b"no address")
    else:
        real.add_instance(name, "bad", port=0)
    (done,) = lines(real, "drain", name, "drained", "--reason", "ticket: 7 \x07&é")
    assert (done["changed"], done["draining"], done["reason"]) == (True, True, "ticket: 7 \x07&é")
    reaches(client.watch_service(name), {"serving", "drained", "leaving"})

    failing = int(real.kind == "consul")  # in etcd, it has no record
    counts = {"service": name, "serving": 1, "draining": 2, "failing": failing, "unreadable": 1}
    assert counts in lines(real, "services") and name in client.services()
    found = {each["key"].split("/")[-1]: each for each in lines(real, "list", name, "--all")}
    assert (found["serving"]["condition"], found["serving"]["reason"]) == ("serving", None)
    assert found["drained"]["reason"] == f"drained by {done['by']}: {done['reason']}"
    assert "its own record" in found["leaving"]["reason"] and "@" in done["by"]
    assert (found["bad"]["condition"], found["bad"]["value"]) == ("unreadable", None)
    assert "port" in found["bad"]["reason"]
    assert not failing or "OSError: disk \x1b[2J full" in found["sick"]["reason"]
    text = invoke("list", name, "--all", f"--url={real.url}").stdout
    assert "\\x07" in text and all(line.isprintable() for line in text.splitlines())


def test_services_are_named_on_every_backend(own_registry, keep, connect):
    for registry in (own_registry, keep(File())):
        for name in ("web", "api", "api-2"):
            registry.add_instance(name, id=name)
        names = connect(registry).services()
        assert [name for name in names if name != "consul"] == ["api", "api-2", "web"]


def test_names_cost_little_in_etcd_and_only_real_services_count(keep, connect, monkeypatch):
    etcd = keep(Etcd())
    etcd.fill({f"/services/big/{n:05}": b"h:1" * 100 for n in range(3000)})
    etcd.fill(
        dict.fromkeys(["/services/stray", "/services//a", "/services/z%2F%25/a/b", "/z"], b"")
    )
    monkeypatch.setattr(pages, "MAX_GROWTH", 1)
    cable = keep(CountingCable("etcd", etcd.server))
    assert connect(cable).services() == ["big", "z/%"]
    assert cable.requests <= 3 and cable.downloaded < 10_000


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_denied_is_never_shown_as_empty(kind, keep, connect):
    if kind == "etcd":
        (registry := keep(Etcd())).secure(app=[("READ", "/services/db/")])
        urls = [registry.url_for("app")]
    else:
        registry = keep(Consul.secured())
        no_nodes = registry.token('service_prefix "" { policy = "read" }')
        urls = [registry.url, f"{registry.url}?token={no_nodes}"]
    registry.add_instance("web", "a")
    with pytest.raises(AccessDenied):
        connect(urls[0]).services()
    for url in urls:
        for command in (["services"], ["list", "web", "--all"], ["drain", "web", "a"]):
            assert "read" in refusal(url, *command)


def test_a_mistyped_name_gets_the_nearest(single):
    single.add_instance("payments", "first")
    for command in (["list"], ["list", "--all"], ["doctor", "--service"]):
        result = invoke(*command, "Paymnets", f"--url={single.url}")
        assert (
            result.returncode == 0 and "Did you mean 'payments'?" in result.stderr + result.stdout
        )
    assert "Did you mean 'payments'?" in refusal(single.url, "drain", "paymnets", "first")
    assert "first'?" in refusal(single.url, "drain", "payments", "frist")


def test_nothing_that_its_process_does_undoes_a_drain(single, connect):
    client, (check, sick) = connect(single), flaky()
    registration = client.register(web := Instance("web", "h", 80, id="a"), check)
    registration.wait_ready()
    watcher = connect(single).watch_service("web")
    lines(single, "drain", "web", "a", "--reason=disk")
    single.expire_session(client.session.status.id)
    single.remove_registered("web", "a")
    eventually(lambda: client.session.status.expirations)
    reaches(watcher, {"a"})
    recorder = Recorder(watcher)
    assert registration.instance.draining

    for fields in ({"weight": 2}, {"draining": True}, {"draining": False}):
        registration.update(**fields)
        registration.wait_ready()
    client.register(web, check).wait_ready()
    sick.set()
    reaches(watcher, {})
    sick.clear()
    reaches(watcher, {"a"})
    single.wipe()
    reaches(connect(single).watch_service("web"), {"a"})
    (again,) = lines(single, "drain", "web", "a", "--reason=another")
    assert (again["changed"], again["reason"]) == (False, "disk")
    assert all(each.draining for change in recorder.changes for each in change.snapshot.values())

    assert lines(single, "undrain", "web", "a")[0]["changed"]
    single.remove_registered("web", "a")
    eventually(lambda: single.version("web"))
    reaches(watcher, {"a": web})
    version = single.version("web")
    throughout(TTL / 2, lambda: single.version("web") == version)


@pytest.mark.parametrize("end", ["close", "crash"])
def test_a_drain_ends_with_its_registration(real, connect, name, end):
    client, web = connect(real), Instance(name, "h", 80, id="a")
    (registration := client.register(web)).wait_ready()
    lines(real, "drain", name, "a")
    registration.close() if end == "close" else crash(client)
    (client if end == "close" else connect(real)).register(web).wait_ready()
    reaches(connect(real).watch_service(name), {"a": web})


def test_a_registrars_successor_keeps_a_drain(real, connect, name):
    first, web = connect(real).registrar(name), Instance(name, "h", 80, id="a")
    first.register(web).wait_ready()
    lines(real, "drain", name, "a")
    first.close(deregister=False)
    connect(real).registrar(name).register(web).wait_ready()
    watcher = connect(real).watch_service(name)
    throughout(TTL / 2, lambda: watcher.snapshot()["a"].draining)


def test_an_instances_own_draining_and_an_operators_are_apart(real, connect, name):
    registration = connect(real).register(Instance(name, "h", 80, id="a", draining=True))
    registration.wait_ready()
    watcher = connect(real).watch_service(name)
    assert lines(real, "drain", name, "a")[0]["changed"]
    assert "own process keeps it" in invoke("undrain", name, "a", f"--url={real.url}").stdout
    assert watcher.snapshot()["a"].draining
    lines(real, "drain", name, "a")
    registration.update(draining=False)
    registration.wait_ready()
    throughout(TTL / 2, lambda: watcher.snapshot()["a"].draining)


def test_draining_the_last_instance_that_serves_is_warned_of(real, connect, name):
    for id in "ab":
        connect(real).register(Instance(name, "h", 80, id=id)).wait_ready()
    results = [invoke("drain", name, id, f"--url={real.url}") for id in "ab"]
    assert [(each.returncode, "no instance" in each.stderr) for each in results] == [
        (0, False),
        (0, True),
    ]


def test_drain_says_why_it_cannot(real, connect, name):
    real.add_instance(name, "foreign")
    assert "other software" in refusal(real.url, "drain", name, "foreign")

    old = Record(Instance(name, "h", 80, id="old"), 1)
    if real.kind == "etcd":
        real.put(f"/services/{name}/old", encode_record(old))
    else:
        check = {"CheckID": f"service:{name}:old", "TTL": "1m", "Status": "passing"}
        service = {"ID": f"{name}:old", "Name": name, "Address": "h", "Port": 80, "Check": check}
        real.http("PUT", "/v1/agent/service/register", {**service, "Meta": own_meta(old)})
    assert "has the id 'old'" in refusal(real.url, "drain", name, "h:80")
    assert "shows the ids" in refusal(real.url, "drain", name, "12345")
    assert not connect(real).watch_service(name).snapshot()["old"].draining

    (client := connect(real, ttl=30)).register(Instance(name, "h", 81, id="dead")).wait_ready()
    crash(client)
    assert "has not confirmed" in refusal(real.url, "drain", name, "dead", "--timeout=0.3")


def test_drain_needs_the_consul_agent_that_has_the_record(keep, connect):
    cluster = keep(Consul(3))
    holder, other, _ = cluster.servers
    connect(cluster.url_of(holder)).register(Instance("web", "h", 80, id="a")).wait_ready()
    assert f"agent on {holder.name}" in refusal(cluster.url_of(other), "drain", "web", "a")
    assert invoke("drain", "web", "a", f"--url={cluster.url_of(other, holder)}").returncode == 0


@pytest.mark.parametrize("from_the_start", [False, True])
def test_on_consul_a_failing_check_is_critical_with_its_reason(
    consul, connect, name, from_the_start, monkeypatch
):
    def heartbeat():
        checks = consul.query(f"/v1/health/checks/{name}")
        return [(c["Status"], c["Output"]) for c in checks if c["CheckID"].startswith("service:")]

    client, (check, sick) = connect(consul), flaky()
    if from_the_start:
        sick.set()
    registration = client.register(Instance(name, "h", 80, id="a"), check)
    from_the_start or registration.wait_ready()
    sick.set()
    eventually(lambda: heartbeat() == [("critical", "OSError: the disk is full")], within=TTL)
    reaches(watcher := client.watch_service(name), {})
    assert registration.status.state is Is.UNHEALTHY
    assert "list --all" in invoke("list", name, f"--url={consul.url}").stderr
    version = consul.version(name)
    throughout(TTL * 1.2, lambda: consul.version(name) == version)

    monkeypatch.setattr(agent, "RESTATE_AFTER", 0.5)
    registration._record.check.replace(Check(lambda: 1 / 0, interval=0.02))
    eventually(lambda: "ZeroDivisionError" in heartbeat()[0][1], within=TTL)
    lines(consul, "drain", name, "a")
    lines(consul, "undrain", name, "a")
    registration._record.check.replace(Check(lambda: True, interval=0.02))
    reaches(watcher, {"a": Instance(name, "h", 80, id="a")})
    assert heartbeat() == [("passing", "")]
    registration._record.check.replace(check)
    becomes(registration, Is.UNHEALTHY)
    registration.close()
    assert heartbeat() == []


def test_a_new_process_that_fails_leaves_the_old_ones_record_alone(real, connect, name):
    connect(real).register(old := Instance(name, "h", 80, id="a")).wait_ready()
    recorder = Recorder(watcher := connect(real).watch_service(name))
    new = connect(real).register(Instance(name, "h", 81, id="a"), Check(bool, interval=0.02))
    becomes(new, Is.UNHEALTHY)
    throughout(TTL / 2, lambda: recorder.steps == [] and watcher.snapshot() == {"a": old})


def test_every_command_that_prints_has_json():
    without = [
        n
        for n, c in _cli.main.commands.items()
        if "--json" not in CliRunner().invoke(c, ["--help"]).output
    ]
    assert sorted(without) == ["relay", "write"]  # which print nothing


def test_an_older_copy_of_the_record_undoes_neither_a_drain_nor_an_undrain(keep, connect):
    etcd = keep(Etcd())
    connect(etcd).register(Instance("web", "h", 80, id="a")).wait_ready()
    watcher = connect(etcd).watch_service("web")
    for command, draining in [("drain", True), ("undrain", False)]:
        old = etcd.get("/services/web/a")
        lines(etcd, command, "web", "a")
        etcd.call("KV", "Put", etcdrpc.PutRequest(key=old.key, value=old.value, lease=old.lease))
        eventually(lambda old=old: etcd.get("/services/web/a").value != old.value, within=TTL)
        reaches(watcher, {"a": Instance("web", "h", 80, id="a", draining=draining)})


def test_on_etcd_a_drain_takes_rights_on_its_own_service_only(keep, connect):
    (etcd := keep(Etcd())).secure(operator=[("READWRITE", "/services/web/")])
    client = connect(etcd.url_for("root"))
    for name in ("web", "db"):  # on one lease
        client.register(Instance(name, "h", 80, id="a")).wait_ready()
    lease = etcd.get("/services/web/a").lease
    for command, draining in [("drain", True), ("undrain", False)]:
        result = invoke(command, "web", "a", f"--url={etcd.url_for('operator')}")
        assert result.returncode == 0, result.stderr
        assert client.registrations["web", "a"].instance.draining is draining
    assert etcd.get("/services/web/a").lease == lease


def test_a_drain_does_not_stray_into_another_registry(consul, keep, connect, name):
    other = keep(Consul())
    connect(other).register(Instance(name, "h", 80, id="a")).wait_ready()
    assert "has no record" in refusal(f"{consul.url},{other.server.address}", "drain", name, "a")
    assert not connect(other).watch_service(name).snapshot()["a"].draining
