"""Registration with one agent, and what the catalog has made of it."""

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

import msgspec

from discovery import DiscoveryError
from discovery.backend import Key, Listing, Record, SessionExpired, Unavailable

from . import rights
from .api import CONSISTENT, STALE, Api
from .services import (
    MAINTENANCE,
    AgentService,
    Check,
    Health,
    check_id,
    is_critical,
    own_meta,
    own_record,
    service_id,
)

REAP_AFTER = "1m"  # the least that Consul allows
_READ = "service:write on its services, and node:read"


class _CatalogNode(msgspec.Struct, rename="pascal"):
    services: dict[str, AgentService] | None = None


class Agent:
    def __init__(self, api: Api, ttl: float) -> None:
        self._api = api
        self._ttl = ttl
        self._node: str | None = None

    def listings(self) -> dict[Key, Listing]:
        services = self._api.get("/v1/agent/services", dict[str, AgentService], right=_READ)
        checks = self._local_checks()
        listings = {}
        for record, own in _with_checks(services.values(), checks):
            drained = any(id.startswith(MAINTENANCE) for id in own)
            passing = own.get(check_id(record.key)) == "passing"
            listings[record.key] = Listing(record, passing and drained >= record.instance.draining)
        return listings

    def catalog(self) -> dict[Key, Listing]:
        # An agent accepts records and heartbeats even when it has no server to pass them on to.
        node = self._node_name()
        if node is None:
            return {}
        reply = self._api.request("GET", f"/v1/catalog/node/{node}", [CONSISTENT], right=_READ)
        if reply.body.strip() == b"null":
            rights.require_nodes(self._api)
            return {}
        services = self._api.decode(reply, _CatalogNode).services or {}
        checks = self._api.get(f"/v1/health/node/{node}", list[Check], [CONSISTENT], right=_READ)
        node_is_up = not is_critical(check for check in checks if not check.service_id)
        return {
            record.key: Listing(record, node_is_up and own[check_id(record.key)] == "passing")
            for record, own in _with_checks(services.values(), checks)
            if check_id(record.key) in own
        }

    def publish(self, record: Record, replacing: Record | None) -> bool:
        if not self._holds(record.key, replacing):
            return False
        instance, id = record.instance, service_id(record.key)
        services = self._client(record.key).agent.service
        if replacing and replacing.instance.draining and not instance.draining:
            services.maintenance(id, "false")
        # Without replace-existing-checks, which would end an operator's maintenance mode.
        registered = services.register(
            instance.name,
            service_id=id,
            address=instance.host,
            port=instance.port,
            tags=list(instance.tags),
            meta={**instance.meta, **own_meta(record)},
            weights={"Passing": instance.weight, "Warning": instance.weight},
            check={
                "CheckID": check_id(record.key),
                "Name": "discovery heartbeat",
                "TTL": f"{self._ttl:.3f}s",
                "DeregisterCriticalServiceAfter": REAP_AFTER,
            },
        )
        self._api.require_written(registered)
        if instance.draining:  # so that DNS and other clients avoid it too
            services.maintenance(id, "true", reason="draining")
        self.heartbeat(record.key)  # a new check starts critical, and an old one keeps its status
        return True

    def heartbeat(self, key: Key) -> None:
        try:
            # No note: a check's output is part of the catalog, and changing it wakes watchers.
            known = self._client(key).agent.check.ttl_pass(check_id(key))
        except Unavailable as error:  # older agents answer 500, current ones 404
            if "does not have associated TTL" not in str(error) and "Unknown" not in str(error):
                raise
            known = False
        if not known:
            raise SessionExpired(f"{self._api.name} has lost the check {check_id(key)!r}")

    def withdraw(self, key: Key, record: Record | None) -> None:
        if not self._holds(key, record):
            return
        client, node = self._client(key), self._node_name()
        client.agent.service.deregister(service_id(key))
        # A current agent passes this on with its own token, and says nothing if that is
        # denied. The entry would then stay in the catalog, passing, for ever.
        with contextlib.suppress(DiscoveryError):
            if record and self._copies(key, STALE).get(node or "") == record:
                client.catalog.deregister(node, service_id=service_id(key))

    def evict(self, record: Record) -> None:
        here = self._node_name()
        for node, copy in self._copies(record.key, CONSISTENT).items():
            if node != here and record.covers(copy):
                self._client(record.key).catalog.deregister(node, service_id=service_id(record.key))

    def _copies(self, key: Key, mode: tuple[str, str]) -> dict[str, Record | None]:
        """What the catalog has under a key, by node."""
        params = [("filter", f'Service.ID == "{service_id(key)}"'), mode]  # the id has no quotes
        found = self._api.get(f"/v1/health/service/{key[0]}", list[Health], params, right=_READ)
        return {copy.node.node: own_record(copy.service) for copy in found}

    def _holds(self, key: Key, record: Record | None) -> bool:
        """An agent has no compare-and-swap. Looking again keeps the race as short as it can be."""
        reply = self._api.request("GET", f"/v1/agent/service/{service_id(key)}", right=_READ)
        held = own_record(self._api.decode(reply, AgentService)) if reply.code == 200 else None
        return held == record

    def _client(self, key: Key) -> Any:
        return self._api.client(f"service:write on {key[0]!r}")

    def _local_checks(self) -> list[Check]:
        checks = list(self._api.get("/v1/agent/checks", dict[str, Check], right=_READ).values())
        self._node = checks[0].node if checks else None
        return checks

    def _node_name(self) -> str | None:
        """It is taken from a check, because /v1/agent/self needs a right that we may lack."""
        if self._node is None:
            self._local_checks()
        return self._node


def _with_checks(
    services: Iterable[AgentService], checks: list[Check]
) -> list[tuple[Record, dict[str, str]]]:
    """This library's records, each with the statuses of its own checks."""
    statuses: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for check in checks:
        statuses[check.service_id][check.check_id] = check.status
    return [(record, statuses[each.id]) for each in services if (record := own_record(each))]
