"""`discovery relay`, `discovery status`, the metrics and the log."""

import json
import logging
import os

from prometheus_client import CollectorRegistry

from discovery import State
from discovery.contrib.prometheus import DiscoveryCollector
from testbed.cable import Cable
from tests.support.commands import DISCOVERY, prints, run, running
from tests.support.sharing import Worker, goes
from tests.support.waiting import TTL, Recorder, becomes, eventually


def test_a_relay_in_the_foreground_takes_over_and_hands_back(real, keep, share, host, name):
    recorder = Recorder(watcher := share(real).watch_prefix(name))
    arguments = ["relay", f"--url={real.url}", f"--share={host.folder}"]
    prints(process := keep(running([*DISCOVERY, *arguments])), f"prefix '{name}' is live")
    goes(watcher, "shared")
    eventually(lambda: not host.relays)
    second = run(*arguments)
    assert second.returncode == 1 and f"process {process.pid} is already" in second.stderr
    assert f"process {process.pid}" in run("status", f"--share={host.folder}").stdout
    process.terminate()
    assert process.wait(10) == 0
    eventually(lambda: host.relays)
    goes(watcher, "shared")
    assert recorder.steps == []


def test_a_relay_in_the_foreground_says_why_it_cannot_run(host):
    assert "needs no relay" in run("relay", "--url=memory://").stderr
    host.folder.chmod(0o777)
    result = run("relay", "--url=etcd://127.0.0.1:1", f"--share={host.folder}")
    assert result.returncode == 1 and "chmod it to 700" in result.stderr


def test_status_shows_watches_ages_errors_and_workers(real, keep, share, host, name, caplog):
    def status(*options):
        return run("status", f"--share={host.folder}", *options)

    caplog.set_level(logging.INFO)
    nothing = status()
    assert (nothing.returncode, nothing.stdout) == (0, "") and "no relay" in nothing.stderr
    cable, prefix = keep(Cable(real.kind, real.server)), name + "\x1b[2J" * (real.kind == "etcd")
    real.add_instance(name, "a")
    worker = Worker(keep, cable.url, host.folder, prefix)
    eventually(worker.is_shared)
    client = share(cable)
    for watcher in (client.watch_prefix(prefix), client.watch_service(name)):
        goes(watcher, "shared")

    found = json.loads((well := status("--json")).stdout)
    assert (well.returncode, found["pid"], found["registry"]) == (0, host.relay.pid, cable.url)
    assert set(found["workers"]) == {os.getpid(), worker.process.pid}
    assert [(w["kind"], w["target"], w["workers"], w["entries"]) for w in found["watches"]] == [
        ("prefix", prefix, 2, 0),
        ("service", name, 1, 1),
    ]
    assert all(w["state"] == "live" and 0 < w["age"] < TTL == w["ttl"] for w in found["watches"])
    assert found["log"] in caplog.text

    cable.cut()
    becomes(watcher, State.STALE)
    text = (unwell := status()).stdout
    (line,) = [line for line in text.splitlines() if f"service '{name}'" in line]
    assert unwell.returncode == 1 and "STALE" in line and cable.address in line
    assert "\x1b" not in text and found["log"] in text and f"service '{name}' is stale" in host.log

    (relay := host.relay).suspend()
    assert (frozen := status()).returncode == 1
    assert f"process {relay.pid}: it does not answer" in frozen.stdout


def test_one_read_from_the_command_line_starts_no_relay(etcd, host):
    for command in (["list", "web"], ["members"], ["doctor"]):
        assert run(*command, f"--url={etcd.url}?share={host.folder}").returncode == 0
    assert list(host.folder.iterdir()) == []


def test_any_worker_reports_the_hosts_watches(real, keep, share, host, name):
    client, registry = share(real), CollectorRegistry()
    registry.register(DiscoveryCollector(client, host=True))
    value = registry.get_sample_value
    assert value("discovery_relay_up") == 0 and not host.started
    real.put(name, b"")
    eventually(Worker(keep, real.url, host.folder, name).is_shared)
    goes(client.watch_service(name), "shared")
    theirs = {"kind": "prefix", "target": name, "ttl": f"{TTL:g}"}
    assert (value("discovery_relay_up"), value("discovery_relay_workers")) == (1, 2)
    assert value("discovery_host_watch_state", {**theirs, "state": "live"}) == 1
    assert value("discovery_host_watch_entries", theirs) == 1
    assert 0 < value("discovery_host_watch_age_seconds", theirs) < TTL
    ours = {"pid": str(os.getpid()), "kind": "service", "target": name}
    assert value("discovery_watch_shared", ours) == 1
    host.relay.suspend()
    assert value("discovery_relay_up") == 0
    eventually(lambda: value("discovery_watch_shared", ours) == 0)
