"""Which instances a Service's EndpointSlices stand for."""

import itertools
import json
import random
import time

import pytest

from discovery import Balancer, ConfigError, Instance, State
from discovery.toolkit import Harness
from tests.support.commands import invoke
from tests.support.slices import pod, put
from tests.support.waiting import TTL, Recorder, eventually, reaches, repeating, throughout


@pytest.fixture(params=["read", "followed"])
def watch(request, kubernetes, connect, name):
    """Gives the watcher, which has either read what was written or followed it."""
    watcher = connect(kubernetes).watch_service(name)
    if request.param == "followed":
        watcher.wait_ready()
    yield watcher
    assert (watcher.status.resyncs, watcher.status.resumes) == (0, 0)


def test_each_set_of_conditions_is_serving_draining_or_absent(kubernetes, watch, name):
    serving = [{}, {"ready": True}, {"ready": True, "serving": False, "terminating": False}]
    draining = [
        {"ready": False, "serving": True, "terminating": True},
        {"ready": True, "serving": True, "terminating": True},  # with publishNotReadyAddresses
        {"terminating": True},
    ]
    absent = [
        {"ready": False},
        {"serving": False},
        {"ready": False, "serving": True},
        {"ready": False, "terminating": True},
        {"ready": False, "serving": False, "terminating": True},
    ]
    groups = {"serving": serving, "draining": draining, "absent": absent}
    pods = [pod(f"{kind}-{n}", **c) for kind in groups for n, c in enumerate(groups[kind])]
    put(kubernetes, name, "a", pods)
    reaches(watch, {f"{kind}-{n}" for kind in ("serving", "draining") for n in range(3)})
    assert all(each.draining == id.startswith("draining") for id, each in watch.snapshot().items())


def test_the_port_is_the_only_one_or_http_or_the_first(kubernetes, watch, name):
    grpc, http, admin = ({"name": n, "port": p} for n, p in [("g", 1), ("http", 2), ("a", 3)])
    cases = {"only": [grpc], "http": [grpc, http], "first": [grpc, admin], "plain": [{"port": 4}]}
    cases |= {"unnumbered": [{"name": "http"}, admin], "none": None, "empty": []}
    for case, ports in cases.items():
        put(kubernetes, name, case, [pod(case)], ports)
    eventually(lambda: watch.status.skipped == 2)
    assert {id: (each.port, each.ports) for id, each in watch.snapshot().items()} == {
        "only": (1, {"g": 1}),
        "http": (2, {"g": 1, "http": 2}),
        "first": (1, {"g": 1, "a": 3}),
        "plain": (4, {}),
        "unnumbered": (3, {"a": 3}),
    }
    put(kubernetes, name, "none", [pod("none")], [http])
    eventually(lambda: watch.status.skipped == 1 and watch.snapshot()["none"].port == 2)


def test_a_pod_counts_once_and_other_endpoints_by_their_address(kubernetes, watch, name):
    bare = {"addresses": ["10.1.0.9"]}
    put(kubernetes, name, "0", [pod("both", "fd00::1"), pod("six", "fd00::2")], family="IPv6")
    put(kubernetes, name, "a", [pod("both"), pod("twice", ready=False), pod("again"), bare])
    put(kubernetes, name, "b", [pod("twice", "10.1.0.2"), pod("reborn", "10.1.0.3"), bare])
    put(kubernetes, name, "c", [pod("again"), pod("again", "10.1.0.4", ready=False)])
    put(kubernetes, name, "d", [bare], [{"port": 81}])
    reaches(watch, {"both", "six", "twice", "again", "reborn", "10.1.0.9:80", "10.1.0.9:81"})
    hosts = [watch.snapshot()[id].host for id in ("both", "six", "twice", "again")]
    assert hosts == ["10.1.0.1", "fd00::2", "10.1.0.2", "10.1.0.1"]


def test_a_balancer_keeps_to_its_zone(kubernetes, watch, name):
    put(kubernetes, name, "a", [pod(z, f"10.1.0.{n}") | {"zone": z} for n, z in enumerate("ab", 1)])
    reaches(watch, {"a", "b"})
    assert watch.snapshot()["b"] == Instance(name, "10.1.0.2", 80, id="b", meta={"zone": "b"})
    assert {Balancer(watch, zone="b").select().id for _ in range(20)} == {"b"}


@pytest.mark.parametrize("conditions", [{}, {"terminating": True}])
def test_a_pod_that_moves_between_slices_is_no_change(kubernetes, connect, name, conditions):
    moving = pod("moving", **conditions)
    put(kubernetes, name, "six", [pod("moving", "fd00::1", **conditions)], family="IPv6")
    put(kubernetes, name, "a", [moving, pod("staying")])
    recorder = Recorder(watcher := connect(kubernetes, ttl=10).watch_service(name))
    put(kubernetes, name, "b", [moving])  # for a moment in two
    put(kubernetes, name, "a", [pod("staying")])
    put(kubernetes, name, "b", [])  # for a moment only in the other family
    put(kubernetes, name, "c", [moving])
    kubernetes.delete_slice(f"{name}-six")
    kubernetes.delete_slice(f"{name}-c")  # for a moment in none
    put(kubernetes, name, "d", [moving, pod("new")])
    reaches(watcher, {"moving", "staying", "new"})
    assert recorder.steps == [({"new": watcher.snapshot()["new"]}, {}, {})]
    kubernetes.delete_slice(f"{name}-d")
    reaches(watcher, {"staying"}, within=TTL)


def test_removals_that_keep_coming_hold_no_change_back_for_long(kubernetes, connect, name):
    recorder = Recorder(watcher := connect(kubernetes).watch_service(name))
    with repeating(lambda n: put(kubernetes, name, "a", [pod(f"p{n}")]), pause=0.05):
        throughout(TTL, lambda: watcher.status.state is State.LIVE)
        assert len(recorder.steps) >= 3
    assert watcher.status.repairs == 0


def test_following_any_changes_gives_what_a_read_gives(kubernetes, connect, name):
    (followed := connect(kubernetes).watch_service(name)).wait_ready()
    chance, states = random.Random(1), [{}, {"ready": False}, {"terminating": True}]
    for _ in range(4):
        for _ in range(15):
            suffix = chance.choice("abc6")
            family, prefix = ("IPv6", "fd00::") if suffix == "6" else ("IPv4", "10.1.0.")
            pods = [
                pod(f"p{n}", f"{prefix}{n}", **chance.choice(states))
                for n in chance.sample(range(1, 9), 4)
            ]
            ports = chance.choice([[{"port": 80}], [{"port": 81, "name": "x"}], None])
            put(kubernetes, name, suffix, pods, ports, family)
        read = connect(kubernetes).watch_service(name)
        reaches(followed, dict(read.snapshot()))
        eventually(lambda read=read: followed.status.skipped == read.status.skipped)
    assert followed.status.resyncs == 0


def test_a_name_may_have_a_namespace(kubernetes, connect, namespace):
    put(kubernetes, "api", "a", [pod("there")], namespace=namespace)
    client, local = connect(kubernetes), connect(kubernetes.url_for(namespace=namespace))
    for each, name in [(client, f"{namespace}/api"), (client, f"api.{namespace}"), (local, "api")]:
        assert each.watch_service(name).select().id == "there"
    assert local.services() == ["api"] and "api" not in client.services()
    reaches(client.watch_service("no-such-namespace/api"), {})


@pytest.mark.parametrize(
    "name",
    ["a,b", "a),x in (b", "API", "a_b", "../a", "a/b/c", "a/b.c", "/a", "a b", "é", "a" * 64, "-a"],
)
def test_a_name_that_no_service_can_have_is_refused(kubernetes, connect, name):
    with pytest.raises(ConfigError, match="cannot name a Kubernetes Service"):
        connect(kubernetes).watch_service(name)


def test_quiet_services_in_a_busy_cluster_cost_little(kubernetes, meddler, connect, name):
    for number in range(20):
        pods = [pod(f"p-{number}-{n}", f"10.1.{number}.{n + 1}", ready=True) for n in range(100)]
        put(kubernetes, name, number, [each | {"nodeName": "node", "zone": "a"} for each in pods])
    client = connect(meddler)
    (large := client.watch_service(name)).wait_ready()
    size = len(kubernetes.call("GET", next(r for r in meddler.requests if name in r).split()[1]))
    small = [client.watch_service(f"{name}-{n}") for n in range(20)]
    for watcher in small:
        watcher.wait_ready()

    def are_in_step():
        """Watches that started half a round apart can stay in two batches, unless hurried."""
        Harness(client).hurry()
        time.sleep(0.3 * TTL)
        return any(each.count(name) >= 20 for each in meddler.requests)

    Harness(client).hurry()
    with repeating(lambda n: kubernetes.touch(), pause=0.1):
        eventually(are_in_step, 10 * TTL)
        downloaded, requests = meddler.downloaded, len(meddler.requests)
        throughout(3 * TTL, lambda: all(w.status.state is State.LIVE for w in [large, *small]))
    assert len(large.snapshot()) == 2000 and meddler.downloaded - downloaded < size
    assert len(meddler.requests) - requests < 12 * 10  # a round for each would take over 12 * 21


def test_the_real_controller_managers_slices_are_followed(kubernetes, connect, namespace):
    core, labels = f"/api/v1/namespaces/{namespace}", {"app": "api"}
    ports = [{"name": "admin", "port": 9}, {"name": "http", "port": 80, "targetPort": 8000}]
    service = {"metadata": {"name": "api"}, "spec": {"selector": labels, "ports": ports}}
    node = {"metadata": {"name": namespace, "labels": {"topology.kubernetes.io/zone": "z1"}}}
    addresses = itertools.count(1)

    def set_ready(name, ready):
        found = kubernetes.get(f"{core}/pods/{name}")
        found["status"] |= {"conditions": [{"type": "Ready", "status": str(ready)}]}
        found["status"].setdefault("podIP", f"10.1.0.{next(addresses)}")
        kubernetes.call("PUT", f"{core}/pods/{name}/status", found)

    kubernetes.call("POST", "/api/v1/nodes", node)
    kubernetes.call("POST", f"{core}/services", service)
    for name in "abc":
        spec = {"nodeName": namespace, "containers": [{"name": "c", "image": "none"}]}
        body = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        kubernetes.call("POST", f"{core}/pods", body)
        set_ready(name, name != "c")
    url = kubernetes.url_for(namespace=namespace)
    watcher = connect(url).watch_service("api")
    with kubernetes.controller_manager("--leader-elect=false", "--max-endpoints-per-slice=2"):
        reaches(watcher, {"a", "b"})
        ports = {"admin": 9, "http": 8000}
        expected = Instance("api", "10.1.0.1", 8000, id="a", meta={"zone": "z1"}, ports=ports)
        assert watcher.snapshot()["a"] == expected
        kubernetes.call("DELETE", f"{core}/pods/a")  # no kubelet ends it, so it stays terminating
        eventually(lambda: watcher.snapshot()["a"].draining)
        assert {watcher.select().id for _ in range(4)} == {"b"}
        lines = invoke("list", "api", "--all", "--json", "--url", url).stdout.splitlines()
        conditions = [json.loads(line)["condition"] for line in lines]
        assert conditions == ["draining", "serving", "failing"]
        set_ready("a", False)
        set_ready("c", True)
        reaches(watcher, {"b", "c"})
