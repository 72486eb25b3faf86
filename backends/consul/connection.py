"""The backend interface in Consul's requests."""

import math
from collections.abc import Collection
from typing import Any

import consul

from discovery.backend import (
    AgentConnection,
    Batch,
    Key,
    Listing,
    Record,
    Roster,
    SessionExpired,
    Settings,
    Stream,
    Target,
)

from . import limits
from .agent import Agent
from .api import CONSISTENT, Api
from .members import MemberPoller
from .queries import BlockingQueries, Queries

MIN_SESSION_TTL, MAX_SESSION_TTL = 10, 86400
MAX_WAIT = 25.0  # with Consul's jitter, under the 30 s after which some 1.22 agents hang up
NO_SESSION = "00000000-0000-0000-0000-000000000000"


class ConsulConnection(AgentConnection):
    def __init__(self, api: Api, settings: Settings, members: MemberPoller) -> None:
        self._members = members
        self._api = api
        self._datacenter = settings.options.get("datacenter")
        # A blocked query that is closed, as for an audit, holds one of the agent's connection
        # slots until its wait ends.
        self._wait = min(MAX_WAIT, settings.audit_interval / 2)
        self._queries = Queries(api)
        self._agent = Agent(api, settings.ttl)
        self._sessions = api.client("session:write").session
        self._session_ttl = min(max(math.ceil(settings.ttl), MIN_SESSION_TTL), MAX_SESSION_TTL)

    def read(self, target: Target) -> Batch:
        return self._queries[target].read()

    def follow(self, target: Target, revision: int) -> Stream:
        return BlockingQueries(self._queries[target], revision, self._wait)

    def probe(self, target: Target) -> int:
        return self._queries[target].probe()

    def members(self, timeout: float) -> Roster:
        return self._members.poll(self._api.with_timeout(timeout))

    def version(self) -> tuple[str, str | None]:
        found = self._api.get("/v1/agent/self", dict[str, Any], right="agent:read")
        return str(found.get("Config", {}).get("Version")), None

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

    def open_session(self) -> str:
        session = self._sessions.create(name="discovery", ttl=self._session_ttl, lock_delay=0)
        self._api.require_written(session)
        return str(session)

    def renew_session(self, session: str) -> None:
        try:
            self._sessions.renew(session)
        except consul.NotFound:
            raise SessionExpired(f"{self._api.name} has no session {session}") from None

    def close_session(self, session: str) -> None:
        self._sessions.destroy(session)

    def ping(self) -> None:
        path = f"/v1/session/info/{NO_SESSION}"
        self._api.index(self._api.request("GET", path, [CONSISTENT], right="no right"))

    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return _only(keys, self._agent.listings())

    def all_listings(self) -> dict[Key, Listing]:
        return self._agent.listings()

    def catalog(self, keys: Collection[Key]) -> dict[Key, Listing]:
        return _only(keys, self._agent.catalog())

    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        return self._agent.publish(record, replacing.record if replacing else None)

    def heartbeat(self, record: Record) -> None:
        self._agent.heartbeat(record.key)

    def withdraw(self, key: Key, listing: Listing) -> None:
        self._agent.withdraw(key, listing.record)

    def evict(self, record: Record) -> None:
        self._agent.evict(record)

    def close(self) -> None:
        self._api.pool.close()


def _only(keys: Collection[Key], listings: dict[Key, Listing]) -> dict[Key, Listing]:
    return {key: listings[key] for key in keys if key in listings}
