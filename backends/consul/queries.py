"""The requests for a service or a prefix, and their replies as batches."""

import abc
import weakref
from collections.abc import Sequence

import msgspec

from discovery.backend import AccessDenied, Batch, Entry, Malformed, Prefix, Service, Target, paced

from . import rights
from .api import CONSISTENT, Api, Params, Request
from .services import HealthEntry, read_health
from .wire import Reply


class Query(abc.ABC):
    path: str
    right: str
    params: Params = ()
    probe_params: Params
    """Parameters that leave the reply's index as it is, but make its body as small as can be."""

    def __init__(self, api: Api, target: Target, filtered: set[Target]) -> None:
        """`filtered` has the targets of which ACLs hid a part at their last consistent read."""
        self.api = api
        self._target = target
        self._filtered = filtered

    def full(self, *params: tuple[str, object]) -> Request:
        every = [*self.params, *params, *self.api.datacenter]
        return Request("GET", self.path, self.right, every, may_be_long=True)

    def probe(self) -> Request:
        # Only a read that does not block is a proof: current agents serve blocking ones from a
        # local stream, whatever consistency is asked for.
        params = [*self.probe_params, CONSISTENT, *self.api.datacenter]
        return Request("GET", self.path, self.right, params)

    def batch(self, reply: Reply, *, consistent: bool) -> Batch:
        index, entries = self.api.index(reply), self.entries(reply)
        # Not every agent sends the header with a blocking query, so only consistent reads count.
        if consistent:
            if rights.is_filtered(reply):
                self._filtered.add(self._target)
            else:
                self._filtered.discard(self._target)
        if entries and self._target in self._filtered:  # an empty batch makes the core read again
            reason = f"Consul's ACLs hide a part of it. The token needs {self.right}."
            entries.append(Entry("hidden by ACLs", Malformed(reason)))
        return Batch(index, entries, complete=True)

    def require_unfiltered(self, reply: Reply) -> None:
        """Raise `AccessDenied` if an empty reply is empty because ACLs hide its entries."""
        if rights.is_filtered(reply):
            raise AccessDenied(
                f"{self.api.name} hides all of {self._target} from this token. The token needs"
                f" {self.right}."
            )

    @abc.abstractmethod
    def entries(self, reply: Reply) -> list[Entry]: ...


class ServiceQuery(Query):
    # The filter empties the reply. The tag saves the server from looking up nodes and checks.
    probe_params = (("tag", "discovery-probe"), ("filter", 'Service.ID == ""'))

    def __init__(self, api: Api, target: Service, filtered: set[Target]) -> None:
        super().__init__(api, target, filtered)
        name = target.name
        self.path = f"/v1/health/service/{name}"
        self.right = f"service:read on {name!r}, and node:read on its nodes"
        self._name = name
        self._known: dict[int, HealthEntry] = {}  # by the hash of the JSON, to save memory

    def entries(self, reply: Reply) -> list[Entry]:
        # Each reply repeats every instance. Only those whose bytes have changed are decoded.
        elements = self.api.decode(reply, list[msgspec.Raw])
        if not elements:
            self.require_unfiltered(reply)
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

    def __init__(self, api: Api, target: Prefix, filtered: set[Target]) -> None:
        super().__init__(api, target, filtered)
        prefix = self._prefix = target.prefix
        self.path = f"/v1/kv/{prefix}"
        self.right = f"key:read on the prefix {prefix!r}"

    def entries(self, reply: Reply) -> list[Entry]:
        pairs = [] if reply.code == 404 else self.api.decode(reply, list[_Pair])
        if not pairs:
            self.require_unfiltered(reply)
            rights.require_prefix(self.api, self._prefix)
        return [Entry(pair.key, pair.value or b"") for pair in pairs]


class Queries:
    """One query for each target that is followed, so that its reads share what is decoded."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._live: weakref.WeakValueDictionary[Target, Query] = weakref.WeakValueDictionary()
        self._newest: Query | None = None  # kept from its first read until it is followed
        self._filtered: set[Target] = set()

    def read(self, targets: Sequence[Target]) -> list[Batch]:
        queries = [self[target] for target in targets]
        replies = self._api.send_all([query.full(CONSISTENT) for query in queries])
        pairs = zip(queries, replies, strict=True)
        return [query.batch(reply, consistent=True) for query, reply in pairs]

    def probe(self, targets: Sequence[Target]) -> list[int]:
        replies = self._api.send_all([self[target].probe() for target in targets])
        return [self._api.index(reply) for reply in replies]

    def __getitem__(self, target: Target) -> Query:
        query = self._live.get(target)
        if query is None:
            query = self._live[target] = self._newest = (
                PrefixQuery(self._api, target, self._filtered)
                if isinstance(target, Prefix)
                else ServiceQuery(self._api, target, self._filtered)
            )
        return query
