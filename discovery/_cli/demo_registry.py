"""The demo's registry, and how the demo's web servers get listed in it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from discovery import Client, Instance
from discovery.toolkit import Harness

from .local import ConsulCluster, EtcdCluster, KubernetesCluster

TTL = 2.0
Outage = tuple[Callable[[], None], Callable[[], None]]  # functions that begin and end an outage


class Registry:
    """A registry in which each web server registers itself, with a client of its own."""

    how = f"register, with a TTL of {TTL:g} s"

    def __init__(self, url: str, outage: Outage | None = None) -> None:
        self.url = url
        self.outage = outage

    @contextlib.contextmanager
    def listing(self, instance: Instance) -> Iterator[Callable[[], None]]:
        """List the instance, and yield a function that has the effect of its server's crash."""
        with Client(self.url, ttl=TTL) as client:
            client.register(instance)
            yield Harness(client).crash


class _Kubernetes(Registry):
    """A cluster with no node or controller, so the demo writes the EndpointSlices itself."""

    how = "are listed, as Kubernetes would list their Pods"

    def __init__(self, cluster: KubernetesCluster) -> None:
        super().__init__(cluster.url, (cluster.kill, self._start))
        self._cluster = cluster
        self._unlisted: list[Instance] = []

    @contextlib.contextmanager
    def listing(self, instance: Instance) -> Iterator[Callable[[], None]]:
        self._unlisted.append(instance)
        if self._cluster.servers[0].running:
            self._start()
        yield lambda: self._cluster.remove_instance(instance.name, instance.id)

    def _start(self) -> None:
        self._cluster.start()
        while self._unlisted:
            instance = self._unlisted.pop()
            self._cluster.add_instance(instance.name, instance.id, instance.port)


@contextlib.contextmanager
def local_registry(kind: str) -> Iterator[Registry]:
    if kind == "memory":
        memory: Any = Client("memory://demo").backend
        yield Registry("memory://demo", (memory.store.stop, memory.store.start))
    elif kind == "kubernetes":
        with KubernetesCluster(EtcdCluster()) as kubernetes:
            yield _Kubernetes(kubernetes)
    else:
        with EtcdCluster() if kind == "etcd" else ConsulCluster() as cluster:
            yield Registry(cluster.url, (cluster.kill, cluster.start))
