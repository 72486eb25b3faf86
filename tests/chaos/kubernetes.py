"""The campaign on an apiserver and its three etcd members.

The writer's state is one slice, which has a Pod for each key and the value as that Pod's zone.
"""

import time
import types

from discovery._cli.local.kubernetes import slices_in
from testbed.cable import Cable
from testbed.kubernetes import Kubernetes, KubernetesMeddler
from tests.support.slices import pod, put
from tests.support.waiting import eventually

from .campaign import TTL, Campaign, _answered


class Cluster:
    """With the methods that the campaign uses on the other registries."""

    def __init__(self, kubernetes):
        self.url, self.start, self.etcd = kubernetes.url, kubernetes.start, kubernetes.etcd
        self.servers = [*kubernetes.servers, *self.etcd.servers]
        self._kubernetes, self.add_instance = kubernetes, kubernetes.add_instance

    def __getattr__(self, name):
        return getattr(self.etcd, name)

    def transact(self, values):
        pods = [pod(key[2:]) | {"zone": value.decode()} for key, value in values.items() if value]
        put(self._kubernetes, "k", "state", pods)

    def back_up(self):
        self.etcd.back_up()
        self.start()


class AsKeys:
    def __init__(self, watcher):
        self._watcher = watcher

    @property
    def status(self):
        return self._watcher.status

    def snapshot(self):
        return _keys(self._watcher.snapshot())

    def subscribe(self, listener):
        def translated(change):
            parts = ("added", "updated", "removed", "snapshot")
            listener(
                types.SimpleNamespace(**{each: _keys(getattr(change, each)) for each in parts})
            )

        self._watcher.subscribe(translated)


def _keys(instances):
    return {f"k/{id}": each.meta["zone"].encode() for id, each in instances.items()}


class KubernetesCampaign(Campaign):
    def _weights(self):
        weights = super()._weights().items()
        return {fault: n for fault, n in weights if fault not in ("expire", "evict")}

    def _start_cluster(self, keep):
        self._kubernetes = kubernetes = keep(Kubernetes(members=3))
        self._cluster, self._meddler = Cluster(kubernetes), keep(KubernetesMeddler(kubernetes))
        self._cables = [cable := keep(Cable("kubernetes", kubernetes.server))]
        for id in "abc":
            kubernetes.add_instance("web", id)
        return kubernetes.url_for(server=f"https://{cable.address}")

    def _watch(self, client):
        return AsKeys(client.watch_service("k"))

    def _use_keys(self, keep, limit):
        """Kubernetes has none."""

    def _list_the_service(self):
        """That was done before the backup."""

    def _rename(self):
        """A slice gets the label of another service."""
        self._remove_a_pod(lambda: self._put_old("a", service="new"))

    def _parent_delete(self):
        """Slices are deleted by a selector."""
        path = f"{slices_in('default')}?fieldSelector=metadata.name=old-a"
        self._remove_a_pod(lambda: self._kubernetes.call("DELETE", path))

    def _put_old(self, id, service="old"):
        fields = {"endpoints": [pod(id)], "ports": [{"port": 80}], "addressType": "IPv4"}
        self._kubernetes.put_slice(service, f"old-{id}", **fields)

    def _remove_a_pod(self, remove):
        for id in "ab":
            eventually(lambda id=id: _answered(self._put_old, id))
        self._replace(self._watchers("watch_service", "old"), set("ab"), {"b"}, remove)

    def _restore(self):
        """The apiserver runs on for a while, with what it has cached."""
        with self._writing, self.contenders.starting_over():
            self._history.sending(self._backed_up)
            self._cluster.etcd.restore()
            self._union.write(self._backed_up, in_cluster=False)
            self._history.settled(answered=True)
            time.sleep(2 * TTL)
            self._kubernetes.stop()
            self._converge(self._backed_up)
