"""Reading a service or a prefix, at once or by blocking queries."""

import abc
import weakref
from collections.abc import Iterator

import msgspec

from discovery.backend import Batch, Entry, Prefix, Stream, Target, paced

from . import rights
from .api import CONSISTENT, Api, Params
from .services import HealthEntry, read_health
from .transport import HttpConnection, Reply


class Query(abc.ABC):
    path: str
    right: str
    params: Params = ()
    probe_params: Params
    """Parameters that leave the reply's index as it is, but make its body as small as can be."""

    def __init__(self, api: Api) -> None:
        self.api = api

    def read(self) -> Batch:
        return self.batch(self.send([*self.params, CONSISTENT]))

    def probe(self) -> int:
        # Only a read that does not block is a proof: current agents serve blocking ones from a
        # local stream, whatever consistency is asked for.
        return self.api.index(self.send([*self.probe_params, CONSISTENT]))

    def send(
        self, params: Params, connection: HttpConnection | None = None, wait: float = 0.0
    ) -> Reply:
        params = [*params, *self.api.datacenter]
        return self.api.request(
            "GET", self.path, params, right=self.right, connection=connection, wait=wait
        )

    def batch(self, reply: Reply) -> Batch:
        return Batch(self.api.index(reply), self.entries(reply), complete=True)

    @abc.abstractmethod
    def entries(self, reply: Reply) -> list[Entry]: ...


class ServiceQuery(Query):
    # The filter empties the reply. The tag saves the server from looking up nodes and checks.
    probe_params = (("tag", "discovery-probe"), ("filter", 'Service.ID == ""'))

    def __init__(self, api: Api, name: str) -> None:
        super().__init__(api)
        self.path = f"/v1/health/service/{name}"
        self.right = f"service:read on {name!r}, and node:read"
        self._name = name
        self._known: dict[int, HealthEntry] = {}  # by the hash of the JSON, to save memory

    def entries(self, reply: Reply) -> list[Entry]:
        # Each reply repeats every instance. Only those whose bytes have changed are decoded.
        elements = self.api.decode(reply, list[msgspec.Raw])
        if not elements:
            rights.require_service(self.api, self._name)
        before, known = self._known, {}
        best: dict[str, HealthEntry] = {}
        for raw in paced(elements):
            digest = hash(bytes(raw))
            health = known[digest] = before.get(digest) or read_health(raw)
            if health.entry is not None:
                rival = best.setdefault(health.entry.key, health)
                if rival is not health and rival.rank < health.rank:
                    best[health.entry.key] = health
        self._known = known
        return [health.entry for health in best.values() if health.entry]


class _Pair(msgspec.Struct, rename="pascal"):
    key: str
    value: bytes | None = None


class PrefixQuery(Query):
    params = (("recurse", ""),)
    probe_params = (("keys", ""), ("separator", "/"))

    def __init__(self, api: Api, prefix: str) -> None:
        super().__init__(api)
        self._prefix = prefix
        self.path = f"/v1/kv/{prefix}"
        self.right = f"key:read on the prefix {prefix!r}"

    def entries(self, reply: Reply) -> list[Entry]:
        pairs = [] if reply.code == 404 else self.api.decode(reply, list[_Pair])
        if not pairs:
            rights.require_prefix(self.api, self._prefix)
        return [Entry(pair.key, pair.value or b"") for pair in pairs]


class Queries:
    """One query for each target that is followed, so that its reads share what is decoded."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._live: weakref.WeakValueDictionary[Target, Query] = weakref.WeakValueDictionary()
        self._newest: Query | None = None  # kept from its first read until it is followed

    def __getitem__(self, target: Target) -> Query:
        query = self._live.get(target)
        if query is None:
            query = self._live[target] = self._newest = (
                PrefixQuery(self._api, target.prefix)
                if isinstance(target, Prefix)
                else ServiceQuery(self._api, target.name)
            )
        return query


class BlockingQueries(Stream):
    def __init__(self, query: Query, index: int, wait: float) -> None:
        self._wait = wait
        self._query = query
        self._index = index
        self._connection: HttpConnection | None = None
        self._closed = False

    def __iter__(self) -> Iterator[Batch]:
        query, pool = self._query, self._query.api.pool
        connection = self._connection = pool.take(new=True)
        try:
            while not self._closed:
                params = [*query.params, ("index", self._index), ("wait", f"{self._wait:.3f}s")]
                batch = query.batch(query.send(params, connection, wait=self._wait * 17 / 16))
                self._index = batch.revision
                yield batch
        finally:
            pool.give_back(connection, reusable=False)

    def close(self) -> None:
        self._closed = True
        if self._connection is not None:
            self._connection.interrupt()
