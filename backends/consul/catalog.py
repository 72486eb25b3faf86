"""Reading an agent's records from the catalog, and finding or removing copies on any node."""

import collections
import itertools
import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping

import msgspec

from discovery.backend import Key, Listing, Record

from . import rights
from .api import CONSISTENT, STALE, Api, Request, prepare
from .rights import READ_RIGHT, write_right
from .services import (
    AgentService,
    Check,
    Health,
    check_id,
    is_critical,
    own_record,
    service_id,
    with_checks,
)

Mode = tuple[str, str]

IDS_PER_FILTER = 16
MAX_FILTER = 2000  # characters: the server parses them slowly
OPERATIONS_PER_TXN = 64


class _CatalogNode(msgspec.Struct, rename="pascal"):
    services: dict[str, AgentService] | None = None


class Catalog:
    def __init__(self, api: Api, ttl: float) -> None:
        self._api = api
        self._ttl = ttl
        self._rivals: dict[Record, tuple[float, Record | None]] = {}
        """For each of our records: when `_newer_elsewhere` last looked, and what it found."""

    def listings(self, node: str, keys: Collection[Key]) -> dict[Key, Listing]:
        # An agent accepts records and heartbeats even when it has no server to pass them on to.
        paths = f"/v1/catalog/node/{node}", f"/v1/health/node/{node}"
        first, second = self._api.send_all(
            [Request("GET", path, READ_RIGHT, [CONSISTENT]) for path in paths]
        )
        if first.body.strip() == b"null":
            rights.require_nodes(self._api)
            return {}
        services = self._api.decode(first, _CatalogNode).services or {}
        checks, wanted = self._api.decode(second, list[Check]), set(keys)
        node_is_up = not is_critical(check for check in checks if not check.service_id)
        alive = {
            record: node_is_up and own[check_id(record.key)].status == "passing"
            for record, own in with_checks(services.values(), checks)
            if record.key in wanted and check_id(record.key) in own
        }
        rivals = self._newer_elsewhere(node, alive)
        return {each.key: Listing(rivals.get(each) or each, alive[each]) for each in alive}

    def remove(
        self, records: Iterable[Record], unwanted: Callable[[Record, str, Record], bool], mode: Mode
    ) -> None:
        """Remove from the catalog each copy for which `unwanted(record, node, copy)` is true."""
        by_key = {record.key: record for record in records}
        doomed = [
            (copy.key, health)
            for copy, health in self._copies(by_key, mode)
            if unwanted(by_key[copy.key], health.node.node, copy)
        ]
        # A transaction is one write for the servers, but may need more rights than we have.
        groups = [
            doomed[at : at + OPERATIONS_PER_TXN] for at in range(0, len(doomed), OPERATIONS_PER_TXN)
        ]
        if len(doomed) > 1:
            replies = self._api.send_all([_deletion(self._api, group) for group in groups])
            groups = [g for g, reply in zip(groups, replies, strict=True) if reply.code != 200]
        self._api.send_all(
            [
                prepare(write_right(key)).catalog.deregister(
                    health.node.node, service_id=service_id(key)
                )
                for key, health in itertools.chain.from_iterable(groups)
            ]
        )

    def _newer_elsewhere(
        self, node: str, records: Collection[Record]
    ) -> Mapping[Record, Record | None]:
        """Map each record to the newer one on another node that watchers prefer, or to None.

        The server has to scan the whole service for this, so it is asked only twice per `ttl`. It
        is never asked about the default id, `host:port`, since a rival would have the same address.
        """
        now = time.monotonic()
        known = {k: v for k, v in self._rivals.items() if now - v[0] < self._ttl / 2}
        asked = {
            each.key: each
            for each in records
            if each not in known and each.instance.id != each.instance.address
        }
        known |= dict.fromkeys(asked.values(), (now, None))
        for copy, health in self._copies(asked, STALE, except_node=node):
            ours = asked[copy.key]
            newest = known[ours][1] or ours
            if copy.incarnation > newest.incarnation and not is_critical(health.checks or ()):
                known[ours] = now, copy
        self._rivals = known
        return {record: rival for record, (_, rival) in known.items()}

    def _copies(
        self, keys: Collection[Key], mode: Mode, except_node: str = ""
    ) -> list[tuple[Record, Health]]:
        """This library's records under these keys, on every node but `except_node`."""
        ids: dict[str, list[str]] = collections.defaultdict(list)
        for key in keys:
            ids[key[0]].append(f'Service.ID == "{service_id(key)}"')  # an id has no quotes
        requests = []
        for name, tests in ids.items():
            # The server tries each test on each instance, so for many ids it is cheaper to get all.
            terms = [f"Node.Node != {json.dumps(except_node)}"] if except_node else []
            if len(tests) <= IDS_PER_FILTER and sum(map(len, tests)) <= MAX_FILTER:
                terms.append(f"({' or '.join(tests)})")
            params = [mode, ("filter", " and ".join(terms))] if terms else [mode]
            requests.append(Request("GET", f"/v1/health/service/{name}", READ_RIGHT, params))
        return [
            (copy, health)
            for reply in self._api.send_all(requests)
            for health in self._api.decode(reply, list[Health])
            if (copy := own_record(health.service)) and copy.key in keys
        ]


def _deletion(api: Api, copies: list[tuple[Key, Health]]) -> Request:
    operations = [
        {
            "Service": {
                "Verb": "delete",
                "Node": health.node.node,
                "Service": {
                    "ID": health.service.id,
                    "Service": health.service.service,
                    **api.tenancy,
                },
            }
        }
        for _, health in copies
    ]
    body = msgspec.json.encode(operations)
    return Request("PUT", "/v1/txn", "node:write", body=body, expected=range(600))
