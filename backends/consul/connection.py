"""The backend interface, implemented with Consul's HTTP API."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from discovery import DiscoveryError
from discovery.backend import (
    AccessDenied,
    AgentConnection,
    Batch,
    Drain,
    Entry,
    Failing,
    Holder,
    Inspection,
    Key,
    Listing,
    LockView,
    Position,
    Prefix,
    Record,
    Refused,
    Roster,
    SessionExpired,
    Settings,
    Stream,
    Target,
)

from . import inspection, kv, limits, locks
from .agent import Agent
from .api import CONSISTENT, NO_RIGHT, STALE, Api
from .catalog import Catalog
from .members import MemberPoller, server_names
from .queries import Queries
from .sessions import Sessions
from .stream import BlockingQueries

NO_SESSION = "00000000-0000-0000-0000-000000000000"
POLLS_PER_TTL = 10  # how often a watch polls while the agent has no connection to spare


class ConsulConnection(AgentConnection):
    proves_by_contents = True
    # An agent answers pipelined requests one by one, and each proof may cross to another site.
    proof_batch = 16
    write_batch = 64

    def __init__(self, api: Api, settings: Settings, members: MemberPoller) -> None:
        self._members = members
        self._api = api
        self._datacenter = settings.options.get("datacenter")
        self._queries = Queries(api)
        self._agent = Agent(api, settings.ttl)
        self._catalog = Catalog(api, settings.ttl)
        self._sessions = Sessions(api)
        self._ttl = settings.ttl

    def read(self, target: Target) -> Batch:
        return self._queries.read([target])[0]

    def follow(self, target: Target, revision: int) -> Stream:
        return BlockingQueries(self._queries[target], revision, self._ttl / POLLS_PER_TTL)

    def probe(self, target: Target) -> int:
        return self._queries.probe([target])[0]

    def probe_many(self, targets: Sequence[Target]) -> list[int]:
        return self._queries.probe(targets)

    def confirm_many(self, held: Sequence[tuple[Target, Position]]) -> list[int | None]:
        found = zip(held, self._queries.read([target for target, _ in held]), strict=True)
        return [batch.revision if position.holds(batch) else None for (_, position), batch in found]

    def members(self, timeout: float) -> Roster:
        return self._members.poll(self._api.with_timeout(timeout))

    def version(self) -> tuple[str, str | None]:
        found = self._api.get("/v1/agent/self", dict[str, Any], right="agent:read")
        return str(found.get("Config", {}).get("Version")), None

    def service_names(self) -> list[str]:
        return inspection.service_names(self._api)

    def inspect(self, name: str | None) -> Iterator[Inspection]:
        return inspection.inspect(
            self._api, sorted(self.service_names()) if name is None else [name]
        )

    def put(self, key: str, value: bytes) -> None:
        limits.check_path(key, "key")
        self._api.require_written(
            self._api.client(f"key:write on {key!r}").kv.put(key, value, dc=self._datacenter)
        )

    def delete(self, key: str) -> None:
        limits.check_path(key, "key")
        self._api.require_written(
            self._api.client(f"key:write on {key!r}").kv.delete(key, dc=self._datacenter)
        )

    def get(self, key: str) -> Entry | None:
        return kv.get(self._api, key)

    def commit(
        self,
        values: Mapping[str, bytes | None],
        versions: Mapping[str, int],
        lock: tuple[str, Holder] | None,
    ) -> bool:
        return kv.commit(self._api, values, versions, lock)

    def open_session(self) -> str:
        return self._sessions.open(self._ttl)

    def renew_session(self, session: str) -> None:
        self._sessions.renew(session)

    def close_session(self, session: str) -> None:
        self._sessions.close([session])

    def open_lock_session(self, ttl: float) -> str:
        return self._sessions.open_for_lock(ttl)

    def view_lock(self, name: str, session: str | None) -> LockView:
        return locks.view(self._api, name)

    def contend(self, name: str, value: bytes, session: str) -> LockView:
        return locks.contend(self._api, name, value, session)

    def leave_lock(self, name: str, session: str) -> bool:
        return locks.leave(self._api, name, session)

    def end_locks(self, claims: Sequence[tuple[str, str]]) -> None:
        with contextlib.suppress(AccessDenied, Refused):
            locks.leave_all(self._api, claims)
        self._sessions.close([session for _, session in claims])

    def follow_lock(self, target: Prefix, revision: int) -> Stream:
        return BlockingQueries(
            locks.KeyQuery(self._api, target.prefix), revision, self._ttl / POLLS_PER_TTL
        )

    def ping(self) -> None:
        path = f"/v1/session/info/{NO_SESSION}"
        self._api.index(self._api.request("GET", path, [CONSISTENT], right=NO_RIGHT))

    def registry_id(self, timeout: float) -> frozenset[str] | None:
        return server_names(self._api.with_timeout(timeout))

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return self._agent.listings(keys)

    def all_listings(self) -> dict[Key, Listing]:
        return self._agent.listings(None)

    def catalog(self, keys: Collection[Key]) -> dict[Key, Listing]:
        node = self._agent.node_name()
        return {} if node is None else self._catalog.listings(node, keys)

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        return self.publish_many([(record, replacing)], session)[0]

    def publish_many(
        self, writes: Sequence[tuple[Record, Listing | None]], session: str | None
    ) -> list[bool]:
        return self._agent.publish(writes)

    def report_failing(self, failing: Sequence[Failing]) -> None:
        if written := self._agent.report_failing(failing):
            with contextlib.suppress(DiscoveryError):  # passing copies elsewhere still expire
                here = self._agent.node_name()
                self._catalog.remove(
                    written, lambda ours, node, copy: node != here and _is_same(ours, copy), STALE
                )

    def set_drain(self, listing: Listing, drain: Drain | None) -> None:
        assert listing.record
        self._agent.set_drain(listing.record, drain)

    def heartbeat(self, record: Record) -> None:
        if not self.heartbeat_many([record])[0]:
            raise SessionExpired(f"{self._api.name} has lost the check of {record.key}")

    def heartbeat_many(self, records: Sequence[Record]) -> list[bool]:
        return self._agent.heartbeat([record.key for record in records])

    def withdraw(self, key: Key, listing: Listing) -> None:
        self.withdraw_many({key: listing})

    def withdraw_many(self, listings: Mapping[Key, Listing]) -> None:
        here = self._agent.node_name() if listings else None
        gone = self._agent.withdraw({key: each.record for key, each in listings.items()})
        records = [record for key in gone if (record := listings[key].record)]
        # A current agent passes a withdrawal on with its own token, and says nothing if that is
        # denied. The entry would then stay in the catalog, passing, for ever.
        with contextlib.suppress(DiscoveryError):
            self._catalog.remove(
                records, lambda ours, node, copy: node == here and copy == ours, STALE
            )

    def evict(self, record: Record) -> None:
        self.evict_many([record], everywhere=False)

    def evict_many(self, records: Sequence[Record], *, everywhere: bool) -> None:
        here = None if everywhere else self._agent.node_name()

        def unwanted(ours: Record, node: str, copy: Record) -> bool:
            if everywhere:  # an older process's copy stays, and takes over
                return _is_same(ours, copy)
            return node != here and ours.covers(copy)

        self._catalog.remove(records, unwanted, CONSISTENT)

    def close(self) -> None:
        self._api.pool.close()


def _is_same(ours: Record, copy: Record) -> bool:
    """Whether both records were written by the same registration."""
    return (copy.incarnation, copy.owner) == (ours.incarnation, ours.owner)
