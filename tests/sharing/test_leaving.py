"""A relay is never worse than watching directly: a bad one is left, and replaced."""

import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import psutil
import pytest
import trustme

import discovery
from discovery import AccessDenied, State, Unavailable
from discovery._sharing import doubt
from discovery.backend import Settings
from testbed.cable import Cable
from testbed.etcd import Etcd
from tests.support.sharing import Worker, goes
from tests.support.waiting import TTL, becomes, errors_of, eventually, reaches, throughout


def test_a_frozen_relay_is_replaced_and_leaves_when_it_thaws(etcd, share, host, name):
    goes(watcher := share(etcd).watch_prefix(name), "shared")
    (frozen := host.relay).suspend()
    etcd.put(name, b"1")
    eventually(lambda: len(host.started) == 2)
    goes(watcher, "shared")
    assert watcher.snapshot() == {name: b"1"}
    frozen.resume()
    eventually(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE)
    goes(watcher, "shared", within=0)


def test_a_deploy_that_adds_an_authority_is_not_held_back(keep, share, tmp_path, monkeypatch):
    authority, server = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    etcd = keep(Etcd(flags=[f"--cert-file={server}", f"--key-file={server}"], tls=True))
    old = share(etcd.tls_url).watch_prefix("k")
    assert "TLS" in str(eventually(lambda: old.status.last_error))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    goes(share(etcd.tls_url).watch_prefix("k"), "shared")


def test_a_worker_leaves_a_relay_that_alone_cannot_reach_the_registry(
    real, share, name, monkeypatch, caplog, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket\n"
        "connect = socket.socket.connect\n"
        "socket.socket.connect = lambda s, to: connect(s, to if type(to) is str else (to[0], 1))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    real.put(name, b"1")
    goes(watcher := share(real).watch_prefix(name), "direct")
    assert watcher.snapshot() == {name: b"1"}
    eventually(lambda: "but the relay does not" in caplog.text)


def test_a_worker_that_starts_in_an_outage_stays_with_its_relay(etcd, keep, share, name, caplog):
    cable = keep(Cable("etcd", etcd.server))
    cable.cut()
    watcher = share(cable, ttl=2).watch_prefix(name)
    eventually(lambda: watcher.status.last_error)
    cable.mend()
    goes(watcher, "shared")
    throughout(2, lambda: watcher.status.shared)
    assert "directly" not in caplog.text


def test_a_new_worker_has_a_denied_watch_tried_again_at_once(keep, share):
    (etcd := keep(Etcd())).secure(app=[("READ", "other/")])
    errors = errors_of(old := share(etcd.url_for("app"), ttl=60).watch_prefix("k/"))
    for _ in range(9):  # each is denied, and by the last the relay's backoff is over 6 s
        with share(etcd.url_for("app"), ttl=60) as client, pytest.raises(AccessDenied):
            client.watch_prefix("k/").wait_ready(TTL)
    eventually(lambda: old.status.last_error and errors)
    etcd.grant("app", "READ", "k/")
    share(etcd.url_for("app"), ttl=60).watch_prefix("k/").wait_ready(TTL)
    becomes(old, State.LIVE)


def test_workers_follow_a_relay_of_their_own_release(etcd, keep, share, host, name, tmp_path):
    goes(share(etcd).watch_prefix(name), "shared")
    shutil.copytree(Path(discovery.__file__).parent, tmp_path / "discovery")
    with open(tmp_path / "discovery" / "relay.py", "a") as file:
        file.write("# the next release\n")
    worker = Worker(keep, etcd.url, host.folder, name, cwd=tmp_path)
    eventually(worker.is_shared)
    assert len(host.relays) == 2


def test_the_applications_modules_do_not_shadow_a_relays(etcd, share, name, tmp_path, monkeypatch):
    for module in ("email", "random", "queue", "logging", "secrets"):
        (tmp_path / f"{module}.py").write_text("raise ImportError('this is the application')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    etcd.put(name, b"1")
    reaches(watcher := share(etcd).watch_prefix(name), {name: b"1"})
    assert watcher.status.shared


def test_a_registry_that_answers_a_worker_only_once_is_no_reason_to_leave(clock):
    failover = mock.Mock()
    failover.ask.side_effect = itertools.cycle([None, Unavailable("down again")])
    pool = mock.Mock(submit=lambda task: task())
    worker = doubt.Doubt(Settings(url=None, options={}), failover, pool)
    for clock.now in range(0, 60, 3):
        worker.consider(Unavailable("down"), is_answered=False)
    assert failover.ask.call_count > 4


@pytest.mark.parametrize(
    ("before", "variables"),
    [
        ("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)", {}),
        ("import os, sys; sys.stdin = open(os.dup(0)); os.close(0)", {}),
        ("import os; os.close(2)", {}),
        ("import os; os.environ['PYTHONINSPECT'] = '1'", {}),
        ("", {"PYTHONWARNINGS": "error", "PYTHONDEVMODE": "1"}),
    ],
)
def test_a_relay_starts_however_its_worker_was_started(etcd, keep, host, name, before, variables):
    worker = Worker(keep, etcd.url, host.folder, name, before=before, env=os.environ | variables)
    eventually(worker.is_shared)
    assert len(host.started) == 1 and "Warning" not in host.log
    (relay := host.relay).terminate()
    eventually(lambda: not relay.is_running() or relay.status() == psutil.STATUS_ZOMBIE, within=10)
