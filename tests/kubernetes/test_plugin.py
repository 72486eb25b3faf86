"""Credentials that a kubeconfig's `exec` prints."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import psutil
import pytest

from discovery import AccessDenied, Client, NotReady, State
from tests.support.waiting import TTL, errors_of, eventually, throughout

from .test_config import SECRET, admin_certificate, replace

VERSION = "client.authentication.k8s.io/v1"


class Plugin:
    """A script beside the kubeconfig. It notes each run, and then prints the file `output`."""

    def __init__(self, kubernetes, name):
        self._kubernetes, self._path = kubernetes, kubernetes.folder / name
        self._path.with_suffix(".runs").touch()
        self.prints(token=kubernetes.tokens["admin"])

    def url(self, first="", **fields):
        lines = ["#!/bin/sh", 'echo "$$ $1 $OWN $KUBERNETES_EXEC_INFO" >> "$0.runs"', first]
        self._path.write_text("\n".join([*lines, 'cat "$0.output"']))
        self._path.chmod(0o700)
        command = {"apiVersion": VERSION, "command": f"./{self._path.name}", "args": ["a;b"]}
        variables = [{"name": "OWN", "value": "$x"}]
        return self._kubernetes.url_for({"exec": command | {"env": variables} | fields})

    def prints(self, lasting=None, **status):
        if lasting is not None:
            expiry = datetime.now(timezone.utc) + timedelta(seconds=lasting)
            status["expirationTimestamp"] = expiry.isoformat()
        replace(self._path.with_suffix(".output"), json.dumps({"status": status}))

    @property
    def runs(self):
        return self._path.with_suffix(".runs").read_text().splitlines()


@pytest.fixture
def plugin(kubernetes, name):
    return Plugin(kubernetes, name)


def test_it_runs_once_for_all_threads_and_not_before_it_is_needed(plugin, connect):
    client = connect(plugin.url(provideClusterInfo=True))
    assert plugin.runs == []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: client.services(), range(8)))
    ((_, argument, variable, info),) = (run.split(" ", 3) for run in plugin.runs)
    assert (argument, variable, json.loads(info)["apiVersion"]) == ("a;b", "$x", VERSION)
    assert json.loads(info)["spec"]["cluster"]["server"].startswith("https://127.0.0.1:")


def test_a_slow_one_is_run_again_before_its_token_expires(kubernetes, plugin, connect, name):
    plugin.prints(lasting=9, token=kubernetes.tokens["admin"])
    expires_at = time.monotonic() + 9
    watcher = connect(plugin.url(first="sleep 0.5"), ttl=1).watch_service(name)
    watcher.wait_ready()  # although a request has only a third of a second
    errors = errors_of(watcher)
    plugin.prints(lasting=3600, token=kubernetes.tokens["admin"])
    eventually(lambda: len(plugin.runs) == 2)
    assert 0.5 < expires_at - time.monotonic() < 2
    throughout(2, lambda: len(plugin.runs) == 2)
    assert not any("plugin" in str(each) for each in errors)


def test_what_is_refused_is_replaced_but_not_without_a_pause(kubernetes, plugin, connect):
    plugin.prints(token="revoked")
    client = connect(plugin.url())
    for _ in range(20):
        with pytest.raises(AccessDenied, match=r"401|that the server refuses"):
            client.services()
    assert 2 <= len(plugin.runs) <= 4
    certificate = admin_certificate(kubernetes)
    plugin.prints(
        clientCertificateData=certificate.cert_chain_pems[0].bytes().decode(),
        clientKeyData=certificate.private_key_pem.bytes().decode(),
    )
    eventually(lambda: client.session.status.state is State.LIVE)
    client.services()


@pytest.mark.parametrize(
    ("first", "problem"),
    [
        ("echo log in first >&2; exit 3", "exited with 3: log in first"),
        (f"echo bad token={SECRET} {SECRET * 6} >&2; exit 1", "exited with 1: bad token=... ..."),
        (f"echo {SECRET}; exit", "did not print an ExecCredential"),
        ("echo '{\"status\": {}}'; exit", "neither a token nor a certificate"),
        (f'printf %s \'{{"status": {{"token": "{SECRET}\\n"}}}}\'; exit', "only printable ASCII"),
        ("read answer || exit 4", "exited with 4"),
        ("expired", "has expired"),
        ("missing", "Install it."),
    ],
)
def test_a_failure_is_named_without_what_was_printed(plugin, connect, first, problem):
    plugin.prints(lasting=-1, token=SECRET)
    missing = {"command": "no-such-plugin", "installHint": "Install it."}
    url = plugin.url(**missing) if first == "missing" else plugin.url(first)
    with pytest.raises(AccessDenied, match="exec plugin") as caught:
        connect(url).services()
    assert problem in str(caught.value) and SECRET not in str(caught.value)


def test_one_that_hangs_holds_up_no_close_and_ends_with_its_client(plugin, name):
    client = Client(plugin.url(first="exec sleep 50"), ttl=10 * TTL)
    with pytest.raises(NotReady):
        client.watch_service(name).wait_ready(0.3)
    process, started = (
        psutil.Process(int(eventually(lambda: plugin.runs)[0].split()[0])),
        time.time(),
    )
    client.close()
    assert time.time() - started < 1
    eventually(lambda: not process.is_running(), within=TTL)


def test_one_that_never_ends_is_killed_and_run_again(plugin, connect, name, monkeypatch):
    monkeypatch.setattr("discovery_backends.kubernetes.credentials.MAX_RUN", 0.3)
    with pytest.raises(AccessDenied, match="did not end within"):
        (watcher := connect(plugin.url(first="exec yes")).watch_service(name)).wait_ready()
    assert not psutil.pid_exists(int(plugin.runs[0].split()[0]))
    plugin.url()
    eventually(lambda: watcher.status.state is State.LIVE)


def test_many_watches_start_together_with_a_certificate(kubernetes, plugin, connect, name):
    certificate = admin_certificate(kubernetes)
    plugin.prints(
        clientCertificateData=certificate.cert_chain_pems[0].bytes().decode(),
        clientKeyData=certificate.private_key_pem.bytes().decode(),
    )
    client = connect(plugin.url(first="yes noise | head -c 200000 >&2"), ttl=10)
    watchers = [client.watch_service(f"{name}-{n}") for n in range(8)]
    errors = [errors_of(each) for each in watchers]
    eventually(lambda: all([each.status.state is State.LIVE for each in watchers]))  # noqa: C419
    assert not any(errors)


def test_an_early_run_and_its_children_end_with_the_client(kubernetes, plugin, name):
    plugin.prints(lasting=5, token=kubernetes.tokens["admin"])
    with Client(plugin.url(), ttl=0.8) as client:
        client.watch_service(name).wait_ready()
        plugin.url(first="sleep 50")
        shell = psutil.Process(int(eventually(lambda: plugin.runs[1:])[0].split()[0]))
        (child,) = eventually(shell.children)
    assert psutil.wait_procs([shell, child], TTL)[1] == [] or child.status() == "zombie"
