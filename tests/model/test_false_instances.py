"""Records that look like an instance and are none, and the other way round."""

import json

import pytest

from discovery import ConfigError, Instance, State
from tests.support.commands import invoke
from tests.support.registries import File
from tests.support.waiting import TTL, eventually, reaches, repeating, throughout

WILDCARDS = ["0.0.0.0", "[::]", "0", "0x0.000", "[0:0::0]", "[::ffff:0.0.0.0]"]


def test_a_wildcard_that_another_program_has_registered_is_skipped(real, connect, name):
    for number, host in enumerate([*WILDCARDS, "0.example.com", "[::1]"]):
        if real.kind == "etcd":
            values = [f"{host}:80", json.dumps({"Addr": f"{host}:80"})]
            real.put(f"/services/{name}/{number}", values[number % 2].encode())
        else:  # Consul refuses the usual spellings for a service, but not for its node
            node = {"Node": f"{name}-{number}", "Address": host.strip("[]")}
            real.http(
                "PUT", "/v1/catalog/register", node | {"Service": {"Service": name, "Port": 80}}
            )
    watcher = connect(real, audit_interval=0.5).watch_service(name)
    assert {each.host for each in watcher.snapshot().values()} == {"0.example.com", "::1"}
    with repeating(lambda n: real.add_instance(f"{name}-other", name, n + 1), pause=0.1):
        throughout(TTL / 2, lambda: watcher.status.state is State.LIVE)
    assert (watcher.status.skipped, watcher.status.resyncs) == (len(WILDCARDS), 0)
    listed = invoke("list", name, "--all", f"--url={real.url}").stdout
    assert listed.count("which no other host can dial") == len(WILDCARDS)


def test_a_wildcard_is_skipped_wherever_it_comes_from(etcd, keep, connect, name):
    (file := keep(File())).path.write_text(json.dumps({name: ["0.0.0.0:80"]}))
    etcd.transact({f"/services/{name}/a": b"any", f"{name}/7": b"[::]:80"})
    for client in (
        connect(file),
        connect(etcd, decode=lambda name, id, value: Instance(name, "::", 80)),
        connect(etcd, layout="go-zero"),
    ):
        watcher = client.watch_service(name)
        assert (len(watcher.snapshot()), watcher.status.skipped) == (0, 1)


def test_op_is_read_however_it_is_written(etcd, connect, name):
    adds = [{"Op": each} for each in (0, "0", 0.0, " 0", "Add", None)]
    others = [{"Op": 1}, {"Op": "1"}, {"op": 1}, {"Op": "delete"}, {"Op": 7}]
    for number, fields in enumerate(adds + others):
        etcd.put(f"/services/{name}/{number}", json.dumps({"Addr": "h:80", **fields}).encode())
    watcher = connect(etcd).watch_service(name)
    assert list(watcher.snapshot()) == [str(number) for number in range(len(adds))]
    assert watcher.status.skipped == len(others)


@pytest.mark.parametrize(
    ("options", "service", "lock"),
    [
        ({}, "/services/{}/", "/services/{}/leader"),
        ({"root": "/prod"}, "/prod/{}/", "/prod/{}/jobs/nightly"),
        ({"layout": "/apps/{name}/nodes/"}, "/apps/{}/nodes/", "/apps/{}/nodes/leader"),
        ({"layout": "go-zero"}, "{}/", "{}"),
    ],
)
def test_a_lock_under_a_services_prefix_is_no_instance(
    etcd, connect, name, options, service, lock, caplog
):
    etcd.put(service.format(name) + "7", b"10.0.0.5:80")
    watcher = connect(etcd, **options).watch_service(name)
    watcher.wait_ready()
    contender = connect(etcd)
    with contender.lock(lock.format(name)), contender.election(lock.format(name), "10.0.0.9:80"):
        eventually(lambda: len(watcher.snapshot()) + watcher.status.skipped == 3)
        assert list(watcher.snapshot()) == ["7"]
    assert caplog.text.count("skipping the record") == 1


def test_a_lock_with_a_services_own_name_is_refused(etcd, memory, connect):
    for client in (connect(etcd), connect(memory)):
        with pytest.raises(ConfigError, match="instance of the service 'api'"):
            client.election("/services/api", "10.0.0.9:80")


def test_an_instance_may_still_have_an_id_like_a_locks(etcd, connect, name):
    client, id = connect(etcd), "zone-a/694d8a1f0c3b2e05"
    client.register(Instance(name, "h", 80, id=id)).wait_ready()
    etcd.put(f"/services/{name}/694d8a1f0c3b2e05", b"h:81")
    etcd.put(f"/services/{name}/zone-a/1767052800000000", b"h:82")
    reaches(client.watch_service(name), {id, "694d8a1f0c3b2e05", "zone-a/1767052800000000"})
