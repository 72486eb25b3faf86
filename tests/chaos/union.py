"""A service in the cluster and in a second registry. Its ports are the number of a write."""

import contextlib
import uuid

from discovery import Client

from .history import contents
from .views import listening_to_states

IDS = ("here", "there")


class Union:
    def __init__(self, cluster):
        self._cluster, self._url = cluster, f"memory://{uuid.uuid4().hex}"
        self._other = Client(self._url).backend.store

    def write(self, number, *, in_cluster=True):
        self._other.commit({"/services/u/there": b"elsewhere:%d" % number})
        if in_cluster:
            self._cluster.add_instance("u", "here", number)

    def views(self, keep, url, **options):
        """The union's watcher, once as each registry's part of it."""
        watcher = keep(Client([url, self._url], **options)).watch_service("u")
        watcher.wait_ready(30)
        return {f"union, {id}": _View(watcher, id) for id in IDS}

    @contextlib.contextmanager
    def outage(self):
        self._other.stop()
        yield
        self._other.start()


class _View:
    """As a watcher of the writer's keys, so that the same judge can be used."""

    def __init__(self, watcher, id):
        self._watcher, self._id = watcher, id

    @property
    def status(self):
        return self._watcher.status

    def snapshot(self):
        return self._as_keys(self._watcher.snapshot())

    def subscribe(self, listener):
        copy, hear = {}, listening_to_states(listener)

        def replay(change):
            copy.update({**change.added, **change.updated})
            for key in change.removed:
                del copy[key]
            hear(self._as_keys(copy), self._as_keys(change.snapshot))

        self._watcher.subscribe(replay)

    def _as_keys(self, instances):
        """A union that lacks one of the two is no state that was ever written."""
        ports = {each.id: each.port for each in instances.values()}
        return contents(ports[self._id]) if sorted(ports) == sorted(IDS) else {}
