"""The requests for a service or a prefix, and their replies as batches.

A target's own index misses some of its changes, so a probe first reads the "table index", which is
that of the whole catalog or key store. While it is unchanged, one request serves many targets.
"""

import abc
import time
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from discovery.backend import AccessDenied, Batch, Entry, Prefix, Service, Target, paced

from ..transport.http1 import Reply
from . import rights
from .api import CONSISTENT, NO_RIGHT, Api, Params, Request
from .services import HealthEntry, read_health

_UNUSED = f"discovery-probe-{uuid.uuid4().hex}"  # no service, key or node has this name
_NO_NODE = ("node-meta", f"discovery-probe:{_UNUSED}")  # matches no node, so nothing is searched


class Query(abc.ABC):
    path: str
    right: str
    params: Params = ()
    table_probe: Request
    """A request whose index moves with every write to the catalog, or to the key store."""
    probes: Sequence[Request]
    """The requests by which `mark` tells whether such a write may have changed this target."""

    def __init__(self, api: Api, target: Target, filtered: set[Target]) -> None:
        """`filtered` holds the targets that ACLs partly hid at their last consistent read."""
        self.api = api
        self.young_at = time.monotonic()
        """When it was created or last restarted. Its blocking queries wait longer as it ages."""
        self._target = target
        self._filtered = filtered
        self.table_index = self.last_mark = 0

    def full(self, *params: tuple[str, object]) -> Request:
        every = [*self.params, *params, *self.api.datacenter]
        return Request("GET", self.path, self.right, every, may_be_long=True)

    def probe(self, path: str, *params: tuple[str, object]) -> Request:
        # Only a read that does not block is a proof: current agents serve blocking ones from a
        # local stream, whatever consistency is asked for.
        right = self.right if path.startswith(self.path) else NO_RIGHT
        return Request("GET", path, right, (*params, CONSISTENT, *self.api.datacenter))

    def batch(self, reply: Reply, *, consistent: bool) -> Batch:
        index, entries = self.api.index(reply), self.entries(reply)
        # Not every agent sends the header with a blocking query, so only consistent reads count.
        if consistent:
            if rights.is_filtered(reply):
                self._filtered.add(self._target)
            else:
                self._filtered.discard(self._target)
        if entries and self._target in self._filtered:  # an empty batch makes the core read again
            entries.append(rights.hidden_entry(self.right))
        return Batch(index, entries, complete=True)

    def require_visible(self, reply: Reply) -> None:
        """Raise `AccessDenied` if an empty reply is empty because ACLs hide the target."""
        if rights.is_filtered(reply):
            raise AccessDenied(
                f"{self.api.name} hides all of {self._target} from this token. The token needs"
                f" {self.right}."
            )

    @abc.abstractmethod
    def entries(self, reply: Reply) -> list[Entry]: ...

    @abc.abstractmethod
    def mark(self, table_index: int, replies: Sequence[Reply]) -> int:
        """From the replies to `probes`, return an index that moves if the target may differ."""


class ServiceQuery(Query):
    def __init__(self, api: Api, target: Service, filtered: set[Target]) -> None:
        super().__init__(api, target, filtered)
        name = target.name
        self.path = f"/v1/health/service/{name}"
        self.right = f"service:read on {name!r}, and node:read on its nodes"
        self._name = name
        self._known: dict[int, HealthEntry] = {}  # by the hash of the JSON, to save memory
        # For a service that never existed, the index covers all nodes, services and checks.
        self.table_probe = self.probe(f"/v1/health/checks/{_UNUSED}", _NO_NODE)
        self.probes = (
            # The filter empties the reply. The tag saves the server from looking up the checks.
            self.probe(self.path, ("tag", "discovery-probe"), ("filter", 'Service.ID == ""')),
            # Only this index moves when an instance registers again under another name.
            self.probe("/v1/catalog/services", _NO_NODE),
        )

    def mark(self, table_index: int, replies: Sequence[Reply]) -> int:
        # Neither probe's index moves when a check that is not passing is given to another service.
        if any(health.is_troubled for health in self._known.values()):
            return table_index
        return max(map(self.api.index, replies))

    def require_visible(self, reply: Reply) -> None:
        super().require_visible(reply)
        rights.require_service(self.api, self._name)

    def entries(self, reply: Reply) -> list[Entry]:
        # Each reply repeats every instance. Only those whose bytes have changed are decoded.
        elements = self.api.decode(reply, list[msgspec.Raw])
        digests, before = list(map(hash, map(bytes, elements))), self._known.get
        found = [
            before(digest) or read_health(raw)
            for digest, raw in paced(zip(digests, elements, strict=True))
        ]
        self._known = dict(zip(digests, found, strict=True))
        entries = {each.entry.key: each.entry for each in found if each.entry}
        if len(entries) < len(found):  # if nodes share an id, keep the best ranked
            ranked = sorted(found, key=lambda each: each.rank, reverse=True)  # on a tie, the first
            entries = {each.entry.key: each.entry for each in reversed(ranked) if each.entry}
        return list(entries.values())


class _Pair(msgspec.Struct, rename="pascal"):
    key: str
    value: bytes | None = None


class PrefixQuery(Query):
    params = (("recurse", ""),)

    def __init__(self, api: Api, target: Prefix, filtered: set[Target]) -> None:
        super().__init__(api, target, filtered)
        prefix = self._prefix = target.prefix
        self.path = f"/v1/kv/{prefix}"
        self.right = f"key:read on the prefix {prefix!r}, or key:list with enable_key_list_policy"
        # For a prefix that has never had a key, Consul gives the index of the whole store.
        self.table_probe = self.probe(self.path + _UNUSED, ("keys", ""))
        self.probes = (self.probe(self.path, ("keys", ""), ("separator", "/")),)

    def mark(self, table_index: int, replies: Sequence[Reply]) -> int:
        # A recursive delete above the prefix leaves it empty, and need not move its index.
        index = self.api.index(replies[0])
        return max(index, table_index) if replies[0].code == 404 else index

    def require_visible(self, reply: Reply) -> None:
        super().require_visible(reply)
        rights.require_prefix(self.api, self._prefix)

    def entries(self, reply: Reply) -> list[Entry]:
        pairs = [] if reply.code == 404 else self.api.decode(reply, list[_Pair])
        return [Entry(pair.key, pair.value or b"") for pair in pairs]


class Queries:
    """Keeps one `Query` for each followed target, so that its reads share decoded instances."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._live: weakref.WeakValueDictionary[Target, Query] = weakref.WeakValueDictionary()
        self._newest: Query | None = None  # kept from its first read until it is followed
        self._filtered: set[Target] = set()

    def read(self, targets: Sequence[Target]) -> list[Batch]:
        """Read the targets from a quorum. Raises `AccessDenied` if ACLs make one look empty."""
        # A stream cannot tell denied from empty, so the core calls this if a target turns empty.
        queries = [self[target] for target in targets]
        replies = self._api.send_all([query.full(CONSISTENT) for query in queries])
        batches, needs_nodes = [], False
        for query, reply in zip(queries, replies, strict=True):
            batches.append(query.batch(reply, consistent=True))
            if not batches[-1].entries and self._is_empty(reply):
                query.require_visible(reply)
                needs_nodes |= isinstance(query, ServiceQuery)
        if needs_nodes:
            rights.require_nodes(self._api)
        return batches

    def probe(self, targets: Sequence[Target]) -> list[int]:
        queries = [self[target] for target in targets]
        table_probes = {type(query): query.table_probe for query in queries}
        replies = self._send(table_probes.values())
        tables = {kind: self._api.index(replies[each]) for kind, each in table_probes.items()}
        moved = [query for query in queries if query.table_index != tables[type(query)]]
        replies = self._send(each for query in moved for each in query.probes)
        for query in moved:
            index = tables[type(query)]
            query.last_mark = query.mark(index, [replies[each] for each in query.probes])
            query.table_index = index
        return [query.last_mark for query in queries]

    def __getitem__(self, target: Target) -> Query:
        query = self._live.get(target)
        if query is None:
            query = self._live[target] = self._newest = (
                PrefixQuery(self._api, target, self._filtered)
                if isinstance(target, Prefix)
                else ServiceQuery(self._api, target, self._filtered)
            )
        return query

    def _is_empty(self, reply: Reply) -> bool:
        return reply.code == 404 or not self._api.decode(reply, list[msgspec.Raw])

    def _send(self, requests: Iterable[Request]) -> Mapping[Request, Reply]:
        """Send each distinct request once."""
        distinct = list(dict.fromkeys(requests))
        return dict(zip(distinct, self._api.send_all(distinct), strict=True))
