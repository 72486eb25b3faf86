"""What later releases and other set-ups do, going by their source.

Where the tested servers cannot give a reply, a proxy in front of them does.
"""

import json
import re

import grpc
import pytest

from discovery import AccessDenied, Instance, Refused, State, Unavailable
from discovery._cli.local.http import request
from discovery.backend import Endpoint, Overloaded, Record
from discovery_backends.consul.api import CONSISTENT
from discovery_backends.consul.catalog import Catalog
from discovery_backends.etcd.errors import from_text
from discovery_backends.etcd.versions import caveats
from testbed.etcd import Etcd
from testbed.meddlers import ConsulMeddler, EtcdMeddler
from tests.support.commands import run, running
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, Recorder, crash, errors_of, eventually, reaches, throughout


def test_everything_works_through_etcds_grpc_proxy(etcd, keep, connect, name, tmp_path):
    address = f"127.0.0.1:{reserve_port(keep)}"
    options = [f"--endpoints={etcd.server.address}", f"--listen-addr={address}"]
    options.append(f"--advertise-client-url={address}")  # from 3.5, it dials that as it starts
    keep(running([etcd.program, "grpc-proxy", "start", *options], cwd=tmp_path))
    eventually(lambda: request(int(address.split(":")[1]), "/health")[0] == 200)
    client = connect(f"etcd://{address}")
    service, quiet = Recorder(client.watch_service(name)), Recorder(client.watch_prefix(name))
    registration = client.register(instance := Instance(name, "127.0.0.1", 80, id="a"))
    service.heard([({"a": instance}, {}, {})])
    throughout(TTL * 1.5, lambda: client.session.status.last_error is None)
    registration.close()
    service.heard([({"a": instance}, {}, {}), ({}, {}, {"a": instance})])
    assert service.states == quiet.states == [State.LIVE]
    assert [(w.status.resumes, w.status.resyncs) for w in client.watchers.values()] == [(0, 0)] * 2


def test_a_refusal_from_a_shared_address_does_not_make_a_dead_member_healthy(etcd, keep, connect):
    balancer = keep(EtcdMeddler(etcd))
    refusal = grpc.StatusCode.INVALID_ARGUMENT, "etcdserver: user name is empty"
    balancer.refusals["Maintenance/Status"] = refusal
    advertised = f"--advertise-client-urls={balancer.url.replace('etcd', 'http')}"
    cluster = keep(Etcd(3, flags=[advertised]))
    dead = cluster.followers()[0]
    dead.kill()
    members = connect(cluster.url_of(cluster.leader())).watch_members()
    members.wait_ready(30)
    assert {each.name: each.healthy for each in members.snapshot().values()}[dead.name] is None


def test_more_registrations_than_fit_into_one_transaction(keep, connect):
    etcd = keep(Etcd(flags=["--max-txn-ops=4"]))
    client, watcher = connect(etcd), connect(etcd).watch_service("web")
    with client._runtime.get().registrations.desired.changed:  # so that one round gets them all
        for port in range(1, 7):
            client.register(Instance("web", "127.0.0.1", port))
    reaches(watcher, {f"127.0.0.1:{port}" for port in range(1, 7)}, within=2 * TTL)


@pytest.mark.parametrize(
    "text",
    [
        "etcdserver: leader changed",
        "etcdserver: request timed out, possibly due to connection lost",
        "etcdserver: rpc not supported for learner",
        "etcdserver: corrupt cluster",
        "etcdserver: invalid auth token",
    ],
)
def test_an_error_of_etcds_own_is_not_blamed_on_tls(text):
    error = from_text(text, Endpoint("a", 1), "")
    assert type(error) is Unavailable and "TLS" not in str(error)


@pytest.mark.parametrize(
    ("version", "faults", "upgrade"),
    [
        ("3.3.27", 2, "3.4.42"),
        ("3.4.36", 1, "3.4.42"),
        ("3.4.42", 0, None),
        ("3.5.16", 2, "3.5.28"),
        ("3.5.28", 0, None),
        ("3.6.0-rc.1", 1, "3.6.9"),
        ("3.7.1", 0, None),
    ],
)
def test_the_doctor_knows_which_etcd_releases_have_faults(version, faults, upgrade):
    text = caveats(version) or ""
    assert ("stale" in text) + ("lose a delete" in text) == faults
    assert re.findall(r"Upgrade to (\S+)", text) == [upgrade] * bool(upgrade)


def test_a_blocking_query_ends_before_an_agents_write_timeout(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    connect(proxy).watch_service(name).wait_ready()
    (wait,) = eventually(lambda: re.findall(r"wait=([\d.]+)s", " ".join(proxy.requests)))
    assert float(wait) * 17 / 16 < 30


def test_a_withdrawal_that_the_agent_may_not_pass_on_still_leaves_the_catalog(
    consul, keep, connect, name
):
    proxy = keep(ConsulMeddler(consul.server))
    client = connect(proxy, ttl=30)
    registration = client.register(Instance(name, "127.0.0.1", 80, id="a"))
    registration.wait_ready()
    forward = proxy._forward

    def keep_from_the_agent(method, url, *rest):
        return (
            (200, {}, b"") if "/agent/service/deregister/" in url else forward(method, url, *rest)
        )

    proxy._forward = keep_from_the_agent
    registration.close()
    eventually(lambda: consul.query(f"/v1/catalog/service/{name}") == [], within=TTL)
    crash(client)
    consul.remove_registered(name, "a")


def test_a_503_for_a_lost_server_is_an_outage_and_no_rate_limit(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    errors = errors_of(watcher := connect(proxy).watch_service(name))
    watcher.wait_ready()
    lost = 503, {}, b"rpc error: code = Unavailable desc = error reading from server: EOF"
    proxy.meddle = lambda url, *reply: "index=" in url and lost
    consul.add_instance(name, name)
    error = eventually(lambda: errors)[0]
    assert isinstance(error, Unavailable) and not isinstance(error, Overloaded)


def test_a_key_that_consul_does_not_take_is_refused_without_a_failover(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda *reply: (500, {}, b"invalid key name, keys should respect the format")
    with pytest.raises(Refused, match="invalid key name"):
        connect(f"{proxy.url},{consul.server.address}").put(f"{name}:x", b"1")


def test_a_service_with_several_ports_is_reached_at_its_default(consul, keep, connect, name):
    consul.add_instance(name, name, port=0)
    proxy = keep(ConsulMeddler(consul.server))

    def add_ports(url, status, headers, body):
        entries = json.loads(body) if "/health/service/" in url else []
        for entry in entries:
            ports = [{"Name": "admin", "Port": 81}, {"Name": "http", "Port": 82, "Default": True}]
            entry["Service"]["Ports"] = ports
        return entries and (status, headers, json.dumps(entries).encode())

    proxy.meddle = add_ports
    assert connect(proxy).watch_service(name).select().port == 82


@pytest.mark.parametrize("left", [0, 1])
def test_results_that_acls_have_filtered_are_reported(consul, keep, connect, name, left, caplog):
    for n in range(left):
        consul.add_instance(name, f"{name}{n}")
    proxy = keep(ConsulMeddler(consul.server))
    filtered = {"X-Consul-Results-Filtered-By-ACLs": "true"}
    proxy.meddle = lambda url, status, headers, body: (
        "index=" not in url and (status, headers | filtered, body)
    )
    watcher = connect(proxy, audit_interval=0.5).watch_service(name)
    if not left:
        with pytest.raises(AccessDenied, match=r"hides all of .* node:read"):
            watcher.wait_ready()
        return
    assert len(watcher.snapshot()) == 1
    throughout(1.5, lambda: (watcher.status.skipped, watcher.status.resyncs) == (1, 0))
    assert caplog.text.count("ACLs hide some of the instances") == 1
    assert "warning" in run("doctor", "--url", proxy.url, "--service", name).stdout


def test_an_empty_blocking_reply_to_a_filtered_watch_is_checked_too(consul, keep, connect, name):
    consul.add_instance(name, name)
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda url, status, headers, body: (
        (status, headers, b"[]")
        if "index=" in url
        else (status, headers | {"X-Consul-Results-Filtered-By-ACLs": "true"}, body)
    )
    recorder = Recorder(watcher := connect(proxy).watch_service(name))
    consul.add_instance(name, f"{name}-2")
    reaches(watcher, {name, f"{name}-2"}, within=TTL)
    assert all(change.snapshot for change in recorder.changes)


def test_a_renewal_that_is_denied_over_one_key_costs_the_other_records_nothing(
    etcd, keep, connect, name
):
    proxy = keep(EtcdMeddler(etcd))
    client = connect(proxy)
    client.register(Instance(name, "127.0.0.1", 80)).wait_ready()
    recorder, session = Recorder(connect(etcd).watch_service(name)), client.session.status.id
    denial = grpc.StatusCode.PERMISSION_DENIED, "etcdserver: permission denied"
    proxy.refusals["Lease/LeaseKeepAlive"] = denial
    eventually(lambda: client.session.status.id != session)
    del proxy.refusals["Lease/LeaseKeepAlive"]
    throughout(TTL + 1, lambda: recorder.steps == [])


@pytest.fixture
def enterprise(consul, keep):
    """It takes any namespace for the default one, and keeps the operations of transactions."""
    proxy = keep(ConsulMeddler(consul.server))
    forward, proxy.operations = proxy._forward, []

    def in_the_default_namespace(method, url, headers, body, port):
        if url.startswith("/v1/txn"):
            proxy.operations += json.loads(body)
        return forward(method, url.replace("ns=team", "x=team"), headers, body, port)

    proxy._forward = in_the_default_namespace
    return proxy


def test_each_operation_of_a_transaction_names_the_namespace(enterprise, connect, name):
    client = connect(enterprise, namespace="team")
    with client.lock(name):
        pass
    assert [each["KV"].get("Namespace") for each in enterprise.operations] == ["team"] * 3

    records = [Record(Instance(name, "127.0.0.1", port), 1) for port in (1, 2)]
    for record in records:
        client.register(record.instance).wait_ready()
    with client._runtime.get().failover.use() as link:
        Catalog(link.connection._api, TTL).remove(records, lambda *copy: True, CONSISTENT)
    deletions = [each["Service"]["Service"] for each in enterprise.operations[3:]]
    assert [each.get("Namespace") for each in deletions] == ["team"] * 2


def test_a_namespace_without_services_is_no_denial(enterprise, connect):
    headers = {"X-Consul-Index": "1"}
    enterprise.meddle = lambda url, *reply: (
        (200, headers, b"{}") if "/catalog/services" in url or "/acl/" in url else None
    )
    client = connect(enterprise, namespace="team")
    assert client.services() == []
    headers["X-Consul-Results-Filtered-By-ACLs"] = "true"
    with pytest.raises(AccessDenied, match="service:read"):
        client.services()
