"""Instances as Consul's services, in both directions."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

import attrs
import msgspec

from discovery import Instance
from discovery.backend import ConfigError, Entry, Key, Malformed, Record

FORMAT_VERSION = "1"
META_PREFIX = "discovery_"
OWN_META_PAIRS = 4
MAINTENANCE = ("_service_maintenance", "_node_maintenance")


class Weights(msgspec.Struct, rename="pascal"):
    passing: int = 1
    warning: int = 1


class AgentService(msgspec.Struct, rename="pascal"):
    id: str = msgspec.field(name="ID")
    service: str = ""
    address: str = ""
    port: int = 0
    tags: list[str] | None = None
    meta: dict[str, str] | None = None
    weights: Weights | None = None
    modify_index: int = 0


class Check(msgspec.Struct, rename="pascal"):
    check_id: str = msgspec.field(name="CheckID")
    status: str
    node: str = ""
    service_id: str = msgspec.field(name="ServiceID", default="")


class Node(msgspec.Struct, rename="pascal"):
    node: str
    address: str = ""
    id: str = msgspec.field(name="ID", default="")


class Health(msgspec.Struct, rename="pascal"):
    node: Node
    service: AgentService
    checks: list[Check] | None = None


_decode_health = msgspec.json.Decoder(Health).decode


def service_id(key: Key) -> str:
    """An agent's ids are shared by all its services, and end up in URL paths."""
    return f"{quote(key[0], safe='')}:{quote(key[1], safe=':[]')}"


def check_id(key: Key) -> str:
    return f"service:{service_id(key)}"


def own_meta(record: Record) -> dict[str, str]:
    fields = {
        "v": FORMAT_VERSION,
        "incarnation": str(record.incarnation),
        "owner": record.owner,
        "draining": "true" if record.instance.draining else None,
    }
    return {META_PREFIX + name: value for name, value in fields.items() if value}


def own_record(service: AgentService) -> Record | None:
    """The record, if this library wrote it in a format that this release may rewrite."""
    meta = service.meta or {}
    if meta.get(META_PREFIX + "v") != FORMAT_VERSION:
        return None
    try:
        instance = Instance(
            service.service,
            service.address,
            service.port,
            id=unquote(service.id.partition(":")[2]),
            tags=service.tags or (),
            meta={key: value for key, value in meta.items() if not key.startswith(META_PREFIX)},
            weight=service.weights.passing if service.weights else 1,
            draining=META_PREFIX + "draining" in meta,
        )
        incarnation = int(meta[META_PREFIX + "incarnation"])
    except (KeyError, ValueError):
        return None
    record = Record(instance, incarnation, meta.get(META_PREFIX + "owner"))
    return record if service_id(record.key) == service.id else None


def is_critical(checks: Iterable[Check]) -> bool:
    """Every check counts: when an agent dies, its TTL checks stay passing and serfHealth fails."""
    return any(
        check.status not in ("passing", "warning") and not check.check_id.startswith(MAINTENANCE)
        for check in checks
    )


@attrs.frozen
class Reading:
    """One element of a health reply. Of several with one key, the highest rank counts."""

    entry: Entry | None
    rank: tuple[int, int] = (0, 0)


def read_health(raw: bytes) -> Reading:
    try:
        health = _decode_health(raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        return Reading(Entry(f"unreadable-{hash(raw):x}", Malformed(str(error))))
    service, checks = health.service, health.checks or ()
    if is_critical(checks):
        return Reading(None)
    weights = service.weights or Weights()
    warning = any(check.status == "warning" for check in checks)
    weight = weights.warning if warning else weights.passing
    draining = weight == 0 or any(check.check_id.startswith(MAINTENANCE) for check in checks)
    condition: dict[str, Any] = {"weight": weight or 1, "draining": draining}
    # Consul knows an instance by node and id. Ours keep their key when they change agents.
    key, rank = f"{health.node.node}/{service.id}", (0, 0)
    try:
        if record := own_record(service):
            key, rank = record.instance.id, (record.incarnation, service.modify_index)
            condition["draining"] |= record.instance.draining
            instance = attrs.evolve(record.instance, **condition)
        else:
            instance = Instance(
                service.service,
                service.address or health.node.address,
                service.port,
                id=service.id,
                tags=service.tags or (),
                meta=service.meta or {},
                **condition,
            )
    except ConfigError as error:
        return Reading(Entry(key, Malformed(str(error))), rank)
    return Reading(Entry(key, instance), rank)
