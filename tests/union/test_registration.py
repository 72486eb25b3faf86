"""Registering in several registries."""

import contextlib
import itertools
import threading
import time

import pytest

from discovery import Check, ConfigError, Instance, NotReady, RegistrationState
from discovery.contrib.requests import session
from testbed.cable import Cable
from tests.support.commands import invoke
from tests.support.upstreams import URL, Upstream
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, repeating, throughout


@pytest.fixture
def views(etcd, consul, connect, name):
    return [connect(each).watch_service(name) for each in (etcd, consul)]


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_registry_costs_the_other_nothing(
    etcd, consul, keep, connect, name, views, frozen
):
    cables = [keep(Cable(each.kind, each.server)) for each in (etcd, consul)]
    client, other = connect(" ".join(each.url for each in cables)), views[1 - frozen]
    registration = client.register(Instance(name, "h", 1, id=name))
    registration.wait_ready()
    for each in views:
        reaches(each, {name})
    recorder = Recorder(other)
    cables[frozen].swallow()
    becomes(registration, RegistrationState.PENDING)
    with pytest.raises(NotReady, match=client.backends[frozen].identity()):
        registration.wait_ready(TTL / 2)
    assert recorder.steps == []
    registration.update(weight=2)
    eventually(lambda: other.snapshot()[name].weight == 2, within=TTL / 2)
    started = time.monotonic()
    client.close()
    assert time.monotonic() - started < 1
    reaches(other, {}, within=TTL / 2)


def test_closing_a_registration_or_a_registrar_withdraws_from_all(a, b, union):
    def listed():
        return [each.client().services() for each in (a, b)]

    with union.register(Instance("one", "h", 1)) as registration:
        registration.wait_ready()
        assert listed() == [["one"]] * 2 and len(union.registrations) == 1
    with union.registrar("owner") as registrar:
        for name in ("two", "three"):
            registrar.register(Instance(name, "h", 1)).wait_ready()
        registrar.deregister("three", "h:1")
        assert listed() == [["two"]] * 2 and registrar.on_probation
    assert listed() == [[], []] and not union.registrations


def test_registries_that_take_none_are_passed_over(kubernetes, etcd, a, connect, tmp_path):
    readers = f"{kubernetes.url} {etcd.url}?layout=kratos file://{tmp_path}/none.json"
    connect(f"{readers} {a.url}").register(Instance("api", "h", 1)).wait_ready()
    assert a.client().services() == ["api"]
    with pytest.raises(ConfigError, match="Kubernetes does registration"):
        connect(readers).register(Instance("api", "h", 1))


def test_what_one_could_never_hold_goes_to_none(a, consul, connect, name):
    client, too_long = connect(f"{a.url} {consul.url}"), {"k": "v" * 600}
    with pytest.raises(ConfigError):
        client.register(Instance(name, "h", 1, meta=too_long))
    assert not client.registrations
    with pytest.raises(ConfigError):
        (registration := client.register(Instance(name, "h", 1))).update(meta=too_long)
    assert registration.instance.meta == {}


def test_a_check_is_called_one_call_at_a_time_and_about_as_often(a, b, union):
    inside, calls, passes = threading.Lock(), [], [True]

    def probe():
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        calls.append(time.monotonic())
        inside.release()
        return passes[0]

    registration = union.register(Instance("api", "h", 1), Check(probe, interval=0.1, fall=1))
    registration.wait_ready()
    throughout(1, lambda: registration.status.state is RegistrationState.VISIBLE)
    assert min(later - earlier for earlier, later in itertools.pairwise(calls)) > 0.08
    passes[0] = False
    eventually(lambda: a.client().services() == b.client().services() == [])


@pytest.mark.parametrize("told", ["etcd", "consul", "both", "both, by a registrar"])
def test_an_operators_drain_reaches_all(etcd, consul, connect, name, views, told):
    client = connect(both := f"{etcd.url} {consul.url}")
    owner = client.registrar(name) if "registrar" in told else client
    owner.register(Instance(name, "h", 1, id=name)).wait_ready()
    url = {"etcd": etcd.url, "consul": consul.url}.get(told, both)
    for command, draining in [("drain", True), ("undrain", False)]:
        result = invoke(command, name, name, "--url", url)
        assert result.returncode == 0, result.stderr

        def all_agree(draining=draining):
            return all(each.snapshot()[name].draining is draining for each in views)

        eventually(all_agree, within=TTL)
        throughout(TTL / 2, all_agree)


def test_a_drain_goes_on_past_a_registry_that_is_down_or_lacks_the_record(
    etcd, consul, connect, name, views
):
    connect(etcd).register(Instance(name, "h", 1)).wait_ready()
    result = invoke("drain", name, "h:1", "--url", "etcd://127.0.0.1:1", "--url", etcd.url)
    assert result.returncode == 1 and "etcd 127.0.0.1:1: " in result.stderr
    eventually(lambda: views[0].snapshot()["h:1"].draining)
    urls = ["--url", consul.url, "--url", etcd.url]
    assert [invoke("undrain", name, id, *urls).returncode for id in ("h:1", "h:2")] == [0, 1]


def test_a_migration_from_consul_to_etcd_fails_no_request(etcd, consul, keep, connect, name):
    def deploy(url):
        stack = keep(contextlib.ExitStack())
        upstream = stack.enter_context(Upstream())
        stack.callback(time.sleep, 0.3)  # as gunicorn's hooks serve on after the withdrawal
        client = stack.enter_context(connect(url))
        client.register(Instance(name, "127.0.0.1", upstream.port)).wait_ready()
        return upstream, stack

    def roll_providers(url):
        for index, (_, old) in enumerate(providers):
            upstream, _ = providers[index] = deploy(url)
            eventually(lambda upstream=upstream: len(upstream.requests) >= 3)
            old.close()

    def call(number):
        reply = callers[-1].post(URL.replace("api", name), timeout=5)
        assert reply.status_code == 200

    providers = [deploy(consul.url) for _ in range(2)]
    callers = [keep(session(connect(consul), attempts=1))]
    with repeating(call, pause=0.01) as calls:
        callers.append(keep(session(connect(both := f"{consul.url} {etcd.url}"), attempts=1)))
        roll_providers(both)
        roll_providers(etcd.url)
        callers.append(keep(session(connect(etcd), attempts=1)))
        roll_providers(etcd.url)
    assert len(calls) > 30 and name not in connect(consul).services()
