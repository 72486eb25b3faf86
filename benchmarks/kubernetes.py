"""Watching an EndpointSlice, beside the official client and lightkube."""

import contextlib
import http.client
import importlib
import json
import ssl
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from discovery._cli.local.kubernetes import slices_in
from testbed.kubernetes import Kubernetes

from .bench import Bench
from .processes import spawned
from .results import Series

DELAY, CPU = "write to listener on Kubernetes, ms", "client CPU per event on Kubernetes, ms"
IMPORT = "import, CPU ms"
OFFICIAL, LIGHTKUBE = "kubernetes", "lightkube"
SIZES = (10, 100)  # endpoints in the slice, of which a controller writes at most 100
LABEL = "kubernetes.io/service-name"
IMPORTS = {
    "discovery": "import discovery, discovery_backends.kubernetes, yaml",
    OFFICIAL: "from kubernetes import config, watch; from kubernetes.client import DiscoveryV1Api",
    LIGHTKUBE: "import lightkube, lightkube.resources.discovery_v1",
}

Heard = Callable[[Any], None]


def _discovery(kubeconfig: str, service: str, heard: Heard) -> None:
    import discovery

    client = discovery.Client("kubernetes://", kubeconfig=kubeconfig)
    client.watch_service(service).subscribe(lambda change: heard(change.snapshot))
    threading.Event().wait()


def _official(kubeconfig: str, service: str, heard: Heard) -> None:
    kubernetes: Any = importlib.import_module("kubernetes")
    kubernetes.config.load_kube_config(kubeconfig)
    request = kubernetes.client.DiscoveryV1Api().list_namespaced_endpoint_slice
    watch = kubernetes.watch.Watch()
    for event in watch.stream(request, "default", label_selector=f"{LABEL}={service}"):
        heard([each.addresses[0] for each in event["object"].endpoints if each.conditions.ready])


def _lightkube(kubeconfig: str, service: str, heard: Heard) -> None:
    import lightkube
    from lightkube.resources.discovery_v1 import EndpointSlice

    config: Any = lightkube.KubeConfig.from_file(kubeconfig)
    client: Any = lightkube.Client(config, trust_env=False)
    for _, found in client.watch(EndpointSlice, namespace="default", labels={LABEL: service}):
        heard([each.addresses[0] for each in found.endpoints if each.conditions.ready])


CONTENDERS = {"discovery": _discovery, OFFICIAL: _official, LIGHTKUBE: _lightkube}


def run(bench: Bench) -> None:
    if "kubernetes" not in bench.kinds:
        return
    with Kubernetes() as cluster:
        bench.results.about["kube-apiserver"] = cluster.get("/version")["gitVersion"]
        for size in SIZES:
            _compare(bench, cluster, size)
    for _ in bench.rounds("Kubernetes: imports"):
        for contender in bench.shuffled(list(IMPORTS)):
            timed = f"import time; t = time.process_time(); {IMPORTS[contender]}"
            command = [sys.executable, "-I", "-c", f"{timed}; print(time.process_time() - t)"]
            seconds = float(subprocess.check_output(command, timeout=60))
            bench.results.add(Series(IMPORT, "kubernetes", contender, 1), seconds, 1e3)


def _compare(bench: Bench, cluster: Kubernetes, size: int) -> None:
    with contextlib.ExitStack() as stack:
        write = stack.enter_context(_writer(cluster, size))
        pipes = {}
        for contender in CONTENDERS:
            cluster.put_slice(name := f"{contender}-{size}", name, **_fields(size, True))
            pipes[contender] = stack.enter_context(_process(cluster, contender, name))
        for _ in bench.rounds(f"Kubernetes: {size} endpoints"):
            began: dict[str, float] = {}
            delays: dict[str, list[float]] = {contender: [] for contender in pipes}
            for number in range(bench.scale.writes):
                for contender in bench.shuffled(list(pipes)):
                    sent_at = write(f"{contender}-{size}", number % 2 == 1)
                    heard_at, count, cpu = _next(pipes[contender])
                    assert count == size - 1 + number % 2
                    delays[contender].append(heard_at - sent_at)
                    began.setdefault(contender, cpu)
                    if number == bench.scale.writes - 1:
                        series = Series(CPU, "kubernetes", contender, size)
                        bench.results.add(series, (cpu - began[contender]) / number, 1e3)
            for contender, each in delays.items():
                series = Series(DELAY, "kubernetes", contender, size)
                bench.results.add(series, statistics.median(each), 1e3)


def _fields(size: int, first_is_ready: bool) -> dict[str, Any]:
    """As the controller writes them."""

    def endpoint(number: int, ready: bool) -> dict[str, Any]:
        target = {"kind": "Pod", "namespace": "default", "name": f"api-7d4b9c6f8-{number:05}"}
        return {
            "addresses": [f"10.1.0.{number + 1}"],
            "conditions": {"ready": ready, "serving": ready, "terminating": False},
            "targetRef": target | {"uid": f"5f0c1d2e-0000-4000-8000-{number:012}"},
            "nodeName": f"node-{number}",
            "zone": "zone-a",
        }

    endpoints = [endpoint(number, first_is_ready or number > 0) for number in range(size)]
    return {"addressType": "IPv4", "endpoints": endpoints, "ports": [{"name": "http", "port": 80}]}


@contextlib.contextmanager
def _writer(cluster: Kubernetes, size: int) -> Iterator[Callable[[str, bool], float]]:
    """The function turns one endpoint's readiness, and returns when it sent that."""
    tls = ssl.create_default_context(cafile=cluster.ca_file)
    connection = http.client.HTTPSConnection(cluster.server.address, timeout=30, context=tls)
    headers = {"Authorization": f"Bearer {cluster.tokens['admin']}"}

    def write(name: str, ready: bool) -> float:
        metadata = {"name": name, "labels": {LABEL: name}}
        body, sent_at = json.dumps({"metadata": metadata} | _fields(size, ready)), time.monotonic()
        connection.request("PUT", f"{slices_in('default')}/{name}", body, headers)
        with connection.getresponse() as reply:
            answer = reply.read()
        assert reply.status == 200, answer
        return sent_at

    with contextlib.closing(connection):
        yield write


@contextlib.contextmanager
def _process(cluster: Kubernetes, contender: str, service: str) -> Iterator[Connection]:
    arguments = [contender, str(cluster.folder / "kubeconfig"), service]
    with spawned(_serve, *arguments) as pipe:
        _next(pipe)  # the first sync
        yield pipe


def _next(pipe: Connection) -> Any:
    if not pipe.poll(60):
        raise TimeoutError("a contender has not heard of a write")
    return pipe.recv()


def _serve(pipe: Connection, contender: str, kubeconfig: str, service: str) -> None:
    def heard(instances: Any) -> None:
        pipe.send((time.monotonic(), len(instances), time.process_time()))

    CONTENDERS[contender](kubeconfig, service, heard)
