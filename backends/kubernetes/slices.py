"""Turning a Service's EndpointSlices into instances."""

import enum
import itertools
import operator
from collections.abc import Mapping, Set
from typing import NamedTuple

import msgspec

from discovery import Instance
from discovery.backend import ConfigError, Entry, Inspection, Malformed, decoded_instance, paced
from discovery.toolkit import join_address

SERVICE_LABEL = "kubernetes.io/service-name"


class Health(enum.IntEnum):
    SERVING = enum.auto()
    DRAINING = enum.auto()
    ABSENT = enum.auto()


class _Conditions(msgspec.Struct, frozen=True, gc=False):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None

    @property
    def health(self) -> Health:
        is_up = self.ready or self.serving is not False
        if self.terminating:
            is_up = self.serving or (is_up and self.ready is not False)
            return Health.DRAINING if is_up else Health.ABSENT
        return Health.SERVING if is_up and self.ready is not False else Health.ABSENT


class _Target(msgspec.Struct, frozen=True, gc=False):
    kind: str = ""
    name: str = ""


class _Endpoint(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    addresses: tuple[str, ...]
    conditions: _Conditions = _Conditions()
    target_ref: _Target = _Target()
    zone: str | None = None


class _Port(msgspec.Struct):
    name: str | None = None
    port: int | None = None


class Metadata(msgspec.Struct, rename="camel"):
    resource_version: int
    name: str = ""
    labels: dict[str, str] = {}


class Object(msgspec.Struct, rename="camel"):
    """An EndpointSlice as the server sends it, which may be just its metadata."""

    metadata: Metadata
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class Slice(NamedTuple):
    version: int
    is_ipv6: bool
    port: int | None
    ports: Mapping[str, int]
    endpoints: Mapping[str, _Endpoint]
    """The endpoints by id, which is the Pod's name, or the address if there is no Pod."""

    @classmethod
    def of(cls, found: Object) -> "Slice":
        numbered = [(each.name, each.port) for each in found.ports or () if each.port]
        ports = {name: number for name, number in numbered if name}
        port = ports.get("http") or next((number for _, number in numbered), None)
        endpoints: dict[str, _Endpoint] = {}
        for each in found.endpoints or ():
            target = each.target_ref
            is_pod = target.kind == "Pod" and target.name
            id = target.name if is_pod else join_address(each.addresses[0], port or 0)
            if id not in endpoints or each.conditions.health < endpoints[id].conditions.health:
                endpoints[id] = each
        version = found.metadata.resource_version
        return cls(version, found.address_type == "IPv6", port, ports, endpoints)

    def differences(self, other: "Slice") -> set[str]:
        """The ids of the endpoints that are not the same in both."""
        ours, theirs = self.endpoints, other.endpoints
        if (self.port, self.ports) != (other.port, other.ports):
            return {*ours, *theirs}
        unequal = map(operator.ne, ours.values(), map(theirs.get, ours))
        return {*itertools.compress(ours, unequal), *theirs.keys() - ours}


NO_SLICE = Slice(0, False, None, {}, {})
Slices = Mapping[str, Slice]


class Copy(NamedTuple):
    """An endpoint as one slice has it. If a Pod is in several, the copy that sorts first wins."""

    drawbacks: tuple[bool, bool]
    """Whether it has no port, and whether it is IPv6."""
    health: Health
    slice_name: str


def choose(slices: Slices, ids: Set[str] | None = None) -> dict[str, Copy]:
    """Return the preferred copy of each endpoint, or only of the endpoints in `ids`."""
    chosen: dict[str, Copy] = {}
    for name, each in slices.items():
        drawbacks = not each.port, each.is_ipv6
        for id in paced(list(each.endpoints if ids is None else each.endpoints.keys() & ids)):
            copy = Copy(drawbacks, each.endpoints[id].conditions.health, name)
            chosen[id] = min(copy, chosen.get(id, copy))
    return chosen


def entry(service: str, slices: Slices, id: str, copy: Copy | None) -> Entry:
    if copy is None or copy.health is Health.ABSENT:
        return Entry(id, None)
    return Entry(id, _instance(service, slices, id, copy))


def inspect(service: str, slices: Slices) -> list[Inspection]:
    found = []
    for id, copy in choose(slices).items():
        record = Inspection.of(service, Entry(id, _instance(service, slices, id, copy)))
        if record.instance and copy.health is Health.ABSENT:
            record = record._replace(condition="failing", reason="it is not ready")
        elif record.condition == "draining":
            record = record._replace(reason="it is terminating")
        found.append(record)
    return found


def _instance(service: str, slices: Slices, id: str, copy: Copy) -> Instance | Malformed:
    source = slices[copy.slice_name]
    endpoint, draining = source.endpoints[id], copy.health is Health.DRAINING
    if not source.port:
        return Malformed("its EndpointSlice has no port: give the Service one")
    host, meta = endpoint.addresses[0], {"zone": endpoint.zone} if endpoint.zone else {}
    try:
        return decoded_instance(service, host, source.port, id, (), meta, 1, draining, source.ports)
    except ConfigError as error:
        return Malformed(str(error))
