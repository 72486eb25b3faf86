"""Converting between instances and Consul's services."""

import collections
import functools
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec

from discovery import Instance
from discovery.backend import ConfigError, Entry, Key, Malformed, Record, decoded_instance

from . import extras

FORMAT_VERSION = "1"
META_PREFIX = "discovery_"
OWN_META_PAIRS = 4  # and one more with named ports
MAINTENANCE = ("_service_maintenance", "_node_maintenance")
_NULL = msgspec.Raw(b"null")


class Weights(msgspec.Struct, rename="pascal", gc=False):
    passing: int = 1
    warning: int = 1


class Port(msgspec.Struct, rename="pascal", gc=False):
    name: str = ""
    port: int = 0
    default: bool = False


class AgentService(msgspec.Struct, rename="pascal", gc=False):
    id: str = msgspec.field(name="ID")
    service: str = ""
    address: str = ""
    port: int = 0
    ports: list[Port] | None = None
    """Since Consul 1.22, a service may have these instead of `port`."""
    tags: tuple[str, ...] | None = None
    meta: dict[str, str] | None = None
    weights: Weights | None = None
    modify_index: int = 0
    kind: str = ""
    # Only other software's services need these two, so they are decoded late.
    proxy: msgspec.Raw = _NULL
    tagged_addresses: msgspec.Raw = _NULL


class Check(msgspec.Struct, rename="pascal", gc=False):
    check_id: str = msgspec.field(name="CheckID")
    status: str
    node: str = ""
    service_id: str = msgspec.field(name="ServiceID", default="")


class DescribedCheck(Check, rename="pascal", gc=False):
    """A check with its text fields, which can be long and which watchers do not need."""

    name: str = ""
    notes: str = ""
    output: str = ""


class Node(msgspec.Struct, rename="pascal", gc=False):
    node: str
    address: str = ""
    id: str = msgspec.field(name="ID", default="")


class Health(msgspec.Struct, rename="pascal", gc=False):
    node: Node
    service: AgentService
    checks: list[Check] | None = None


C = TypeVar("C", bound=Check)

_decode_health = msgspec.json.Decoder(Health).decode
_needs_no_quoting = re.compile(r"[A-Za-z0-9_.:-]+").fullmatch


def service_id(key: Key) -> str:
    """Consul's id for a record. It must be unique on the agent, and safe in a URL's path."""
    return f"{quote(key[0], safe='')}:{quote(key[1], safe=':[]')}"


def check_id(key: Key) -> str:
    return f"service:{service_id(key)}"


def maintenance_id(key: Key) -> str:
    return f"{MAINTENANCE[0]}:{service_id(key)}"


def draining_id(key: Key) -> str:
    """The id of the check by which an instance drains itself. Its prefix is that of maintenance.

    Watchers therefore read the check as maintenance. Real maintenance mode is left to operators,
    because while it is on, Consul ignores a second request for it.
    """
    return f"{maintenance_id(key)}/draining"


def own_meta(record: Record) -> dict[str, str]:
    fields = {
        "v": FORMAT_VERSION,
        "incarnation": str(record.incarnation),
        "owner": record.owner,
        "draining": "true" if record.instance.draining else None,
        "ports": ",".join(f"{name}={port}" for name, port in sorted(record.instance.ports.items())),
    }
    return {META_PREFIX + name: value for name, value in fields.items() if value}


def own_record(service: AgentService) -> Record | None:
    """The record, if this library wrote it in a format that this release may rewrite."""
    found = _own_instance(service, (service.weights or Weights()).passing, draining=False)
    return Record(*found, (service.meta or {}).get(META_PREFIX + "owner")) if found else None


def _own_instance(
    service: AgentService, weight: int, *, draining: bool
) -> tuple[Instance, int] | None:
    """The instance and its incarnation, if this library registered the service."""
    meta = service.meta or {}
    if meta.get(META_PREFIX + "v") != FORMAT_VERSION:
        return None
    name, (start, _, id) = sys.intern(service.service), service.id.partition(":")
    if start != name or not _needs_no_quoting(service.id):
        id = unquote(id)
        if service_id((name, id)) != service.id:
            return None
    labels = {key: value for key, value in meta.items() if not key.startswith(META_PREFIX)}
    draining |= META_PREFIX + "draining" in meta
    try:
        host, port, tags = service.address, service.port, service.tags or ()
        ports = _own_ports(meta.get(META_PREFIX + "ports", ""))
        instance = decoded_instance(name, host, port, id, tags, labels, weight, draining, ports)
        return instance, int(meta[META_PREFIX + "incarnation"])
    except (KeyError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _own_ports(text: str) -> Mapping[str, int]:
    pairs = (pair.partition("=") for pair in text.split(",") if pair)
    return {name: int(port) for name, _, port in pairs}


def with_checks(
    services: Iterable[AgentService], checks: Iterable[C]
) -> list[tuple[Record, dict[str, C]]]:
    """This library's records, each with its own checks by their ids."""
    by_service: dict[str, dict[str, C]] = collections.defaultdict(dict)
    for check in checks:
        by_service[check.service_id][check.check_id] = check
    return [(record, by_service[each.id]) for each in services if (record := own_record(each))]


def is_critical(checks: Iterable[Check]) -> bool:
    """Whether any check other than a maintenance check is critical."""
    # Node checks count too: when an agent dies, its TTL checks stay passing and serfHealth fails.
    return any(
        check.status not in ("passing", "warning") and not check.check_id.startswith(MAINTENANCE)
        for check in checks
    )


class HealthEntry(msgspec.Struct, gc=False):
    """One element of a health reply. If several have the same key, the highest `rank` wins."""

    entry: Entry | None
    incarnation: int = 0
    index: int = 0
    is_troubled: bool = False
    """Whether one of its checks, other than a maintenance check, is not passing."""

    @property
    def rank(self) -> tuple[int, int]:
        return self.incarnation, self.index


def read_health(raw: msgspec.Raw) -> HealthEntry:
    try:
        health = _decode_health(raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        return HealthEntry(Entry(f"unreadable-{hash(bytes(raw)):x}", Malformed(str(error))))
    return to_entry(health.node, health.service, health.checks or ())


def to_entry(node: Node, service: AgentService, checks: Iterable[Check]) -> HealthEntry:
    troubled = [check for check in checks if check.status != "passing"]
    found = (
        HealthEntry(None)
        if troubled and is_critical(troubled)
        else _usable(node, service, troubled)
    )
    found.is_troubled = any(not check.check_id.startswith(MAINTENANCE) for check in troubled)
    return found


def _usable(node: Node, service: AgentService, troubled: list[Check]) -> HealthEntry:
    weights = service.weights or Weights()
    weight, draining = weights.passing, False
    if troubled:
        if any(check.status == "warning" for check in troubled):
            weight = weights.warning
        draining = any(check.check_id.startswith(MAINTENANCE) for check in troubled)
    draining |= weight == 0
    # Consul identifies an instance by node and id. This library's instances are keyed by id alone,
    # so that they keep their key when they move to another agent.
    if found := _own_instance(service, weight or 1, draining=draining):
        instance, incarnation = found
        return HealthEntry(Entry(instance.id, instance), incarnation, service.modify_index)
    key = f"{node.node}/{service.id}"
    try:
        return HealthEntry(Entry(key, _foreign_instance(node, service, weight or 1, draining)))
    except (ConfigError, msgspec.DecodeError) as error:
        return HealthEntry(Entry(key, Malformed(str(error))))


def _foreign_instance(node: Node, service: AgentService, weight: int, draining: bool) -> Instance:
    name, host = sys.intern(service.service), service.address or node.address
    if (
        service.kind == "connect-proxy"
        and extras.destination(service.proxy).lower() == name.lower()
    ):
        raise ConfigError("it is the service's sidecar proxy, which takes only the mesh's traffic")
    ports, addresses = extras.read_tagged(service.tagged_addresses, host)
    ports |= {
        each.name: each.port
        for each in service.ports or ()
        if extras.can_name(each.name, each.port)
    }
    port = service.port or next((each.port for each in service.ports or () if each.default), 0)
    tags, meta = service.tags or (), addresses | (service.meta or {})
    if weight == 1 and (own := extras.kratos_weight(service.tagged_addresses, meta)) is not None:
        weight, draining = max(own, 1), draining or own <= 0
    return decoded_instance(name, host, port, service.id, tags, meta, weight, draining, ports)
