"""Locks beside the servers' own programs, other keys and rights."""

import pytest

from discovery import (
    AccessDenied,
    Refused,
)
from discovery._cli.local.cluster import find_program
from testbed.consul import Consul
from testbed.etcd import Etcd
from tests.support.commands import prints, running
from tests.support.locks import etcdctl_command
from tests.support.waiting import eventually, throughout


@pytest.mark.parametrize(
    ("program", "spelling"),
    [
        ("etcdctl lock", "{}"),
        ("etcdctl lock", "/{}/"),
        ("etcdctl elect", "{}"),
        ("consul lock", "{}"),
        ("consul lock", "/{}//a/"),
    ],
)
def test_the_registries_own_programs_exclude_and_are_excluded(
    shared, keep, connect, name, program, spelling
):
    name = spelling.format(name)
    registry = shared["consul" if "consul" in program else "etcd"]
    if program == "consul lock":
        command = [
            find_program("consul"),
            "lock",
            f"-http-addr={registry.server.address}",
            name,
            "echo theirs; exec sleep 60",
        ]
        sign = "theirs"
    else:
        verb = program.split()[1]
        command, sign = (
            etcdctl_command(registry, verb, name, *["theirs"] * (verb == "elect")),
            f"{name}/",
        )
    client = connect(registry)
    with client.lock(name):
        process = keep(running(command))
        throughout(1.5, lambda: process.lines == [])
    prints(process, sign)
    election = client.election(name, "ours")
    assert not client.lock(name).acquire(0.5) and not election.is_leader
    eventually(lambda: election.leader == ("theirs" if "elect" in program else ""))
    process.terminate()
    eventually(lambda: election.is_leader, within=10)
    if program == "etcdctl elect":
        prints(keep(running(etcdctl_command(registry, "elect", "-l", name))), "ours")


def test_other_keys_and_locks_under_a_name_do_not_contend(registry, connect, name):
    client = connect(registry)
    registry.put(f"{name}/config", b"1")
    with client.lock(f"{name}/nightly"), client.lock(f"{name}2"):
        assert client.lock(name).acquire(0)


def test_on_consul_a_key_that_is_no_lock_is_left_alone(consul, connect, name):
    consul.put(f"{name}/.lock", b"mine")
    with pytest.raises(Refused, match="not a lock"):
        connect(consul).lock(name).acquire()


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_the_documented_rights_suffice_and_missing_ones_are_named(kind, keep, connect):
    if kind == "etcd":
        (registry := keep(Etcd())).secure(app=[("READWRITE", "n/")], reader=[("READ", "n/")])
        app, reader = connect(registry.url_for("app")), connect(registry.url_for("reader"))
    else:
        registry = keep(Consul.secured())
        rules = 'session_prefix "" {{ policy = "write" }}\nkey_prefix "n/" {{ policy = "{}" }}'
        app, reader = (
            connect(registry, token=registry.token(rules.format(each)))
            for each in ("write", "read")
        )
        with pytest.raises(AccessDenied, match="session:write"):
            connect(registry).lock("n").acquire()
    for client, name in [(reader, "n"), (app, "other")]:
        with pytest.raises(AccessDenied, match=f"write.* on the prefix '{name}/'"):
            client.lock(name).acquire()
    denied, observer = app.election("other"), reader.election("n")
    eventually(lambda: isinstance(denied.last_error, AccessDenied))
    app.election("n", "me")
    eventually(lambda: observer.leader == "me")
