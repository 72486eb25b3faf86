"""What is built on a watcher works on Kubernetes, and what it lacks says why."""

import json

import pytest

from discovery import ConfigError, Instance, State
from discovery.contrib.requests import session
from tests.support.commands import invoke, python
from tests.support.slices import pod, put
from tests.support.upstreams import Upstream
from tests.support.waiting import eventually, reaches

from .test_plugin import Plugin


@pytest.mark.parametrize("login", ["token", "plugin"])
def test_workers_share_a_relay(kubernetes, host, connect, name, login):
    plugin = Plugin(kubernetes, name)
    url = plugin.url() if login == "plugin" else kubernetes.url
    watchers = [connect(url, share=host.folder).watch_service(name) for _ in range(2)]
    eventually(lambda: all(each.status.shared for each in watchers))
    put(kubernetes, name, "a", [pod("a", terminating=True) | {"zone": "z"}])
    expected = Instance(name, "10.1.0.1", 80, id="a", meta={"zone": "z"}, draining=True)
    for watcher in watchers:
        reaches(watcher, {"a": expected})
    assert len(host.started) == 1 and kubernetes.tokens["admin"] not in host.log


def test_other_rights_or_another_namespace_share_nothing(kubernetes, connect):
    urls = [kubernetes.url_for(), kubernetes.url_for("app"), kubernetes.url_for(namespace="x")]
    backends = [connect(url).backend for url in [*urls, kubernetes.url]]
    assert len({each.fingerprint() for each in backends}) == 3
    assert len({each.identity() for each in backends}) == 2


def test_a_worker_boots_from_the_disk_cache(kubernetes, connect, name, tmp_path):
    kubernetes.add_instance(name, "a")
    reaches(connect(kubernetes, cache_dir=tmp_path).watch_service(f"default/{name}"), {"a"})
    eventually(lambda: list(tmp_path.glob("*.snapshot")))
    kubernetes.server.freeze()
    watcher = connect(kubernetes, cache_dir=tmp_path).watch_service(f"default/{name}")
    assert watcher.select().id == "a" and watcher.status.state is State.STALE


def test_requests_are_routed_also_to_another_namespace(kubernetes, connect, keep, name):
    kubernetes.add_instance(name, "a", (upstream := keep(Upstream())).port)
    for host, namespace in [(name, "default"), (f"{name}.default", "elsewhere")]:
        http = keep(session(connect(kubernetes.url_for(namespace=namespace))))
        assert http.get(f"http://{host}.service/").text == str(upstream.port)


def test_a_forked_child_watches_and_holds_nothing_of_its_parent(kubernetes, name):
    plugin = Plugin(kubernetes, name)
    kubernetes.add_instance(name, "a")
    program = """
        import os, sys, discovery
        client = discovery.Client(sys.argv[1], ttl=3)
        watcher, lock = client.watch_service(sys.argv[2]), client.lock(sys.argv[2])
        watcher.wait_ready(20)
        lock.acquire()
        if os.fork() == 0:
            sys.exit(lock.acquire(0) or watcher.select().id != "a" or not client.services())
        assert os.wait()[1] == 0 and lock.release()
    """
    python(program, plugin.url(), name)
    assert len(plugin.runs) == 1


def test_the_commands_work(kubernetes, namespace):
    put(kubernetes, "api", "a", [pod("a"), pod("b", ready=False)], namespace=namespace)
    url = ["--url", kubernetes.url_for(namespace=namespace)]
    counts = {"serving": 1, "draining": 0, "failing": 1, "unreadable": 0}
    assert json.loads(invoke("services", "--json", *url).stdout) == {"service": "api", **counts}
    assert "10.1.0.1:80" in invoke("list", "api", *url).stdout
    report = invoke("doctor", "--service", "apj", *url)
    assert "version: v1." in report.stdout and "Did you mean 'api'?" in report.stdout
    for command in (["drain", "api", "a"], ["register", "api", "127.0.0.1:80"]):
        refusal = invoke(*command, *url)
        assert refusal.returncode and "registration and draining itself" in refusal.stderr
    program = "from discovery._cli import main; main()"
    assert int(
        python(program, "lock", "a/b", *url, "--", "printenv", "DISCOVERY_LOCK_TOKEN").stdout
    )


def test_keys_are_refused(kubernetes, connect):
    with pytest.raises(ConfigError, match="Kubernetes has no keys"):
        connect(kubernetes).watch_prefix("a/")


def test_it_needs_no_client_library_of_kubernetes(kubernetes):
    program = "import discovery, sys; discovery.Client(sys.argv[1]).services(); print(*sys.modules)"
    loaded = set(python(program, kubernetes.url).stdout.split())
    assert "h11" in loaded and not loaded & {"kubernetes", "urllib3", "consul", "h2"}
