"""The value under a service's key, in registries that store plain keys and values."""

import codecs
from collections.abc import Callable
from typing import Any, Literal

import attrs
import msgspec

from .._config import is_wildcard
from .._model import ConfigError, Instance, decoded_instance, parse_flag, split_address
from .frameworks import Document, named_ports, recognise, text_values, whole

FORMAT_VERSION = 1

Key = tuple[str, str]  # a service's name and an instance's id


@attrs.frozen
class Drain:
    """An operator's order to send an instance no requests."""

    by: str
    """Who gave the order. It is empty for the registry's own switch, such as `consul maint`."""
    reason: str

    def __str__(self) -> str:
        what = f"drained by {self.by}" if self.by else "in maintenance"
        return f"{what}: {self.reason}" if self.reason else what


@attrs.frozen
class Record:
    """An instance as this library registers it.

    `incarnation` orders the processes that have registered the same id: the highest is the
    newest. `owner` is the name of a registrar.
    """

    instance: Instance
    incarnation: int
    owner: str | None = None
    drain: Drain | None = attrs.field(default=None, eq=False, kw_only=True)
    """An operator's drain, which makes watchers see the instance as draining in any case."""
    acknowledged: bool | None = attrs.field(default=None, eq=False, kw_only=True)
    """Whether the process that registered it knows of the last drain or undrain.

    It is None if that process does not keep drains, and so would overwrite one.
    """

    @property
    def key(self) -> Key:
        return self.instance.name, self.instance.id

    def covers(self, other: "Record | None") -> bool:
        """Whether the writer of this record may replace or remove `other`."""
        return covers(self.incarnation, self.owner, other)


def covers(incarnation: int, owner: str | None, record: Record | None) -> bool:
    """Whether a process with this incarnation and owner may replace or remove `record`.

    That is true of its own records, and of those that an earlier process of the same owner left.
    """
    if record is None or record.owner != owner:
        return False
    return record.incarnation == incarnation if owner is None else record.incarnation <= incarnation


@attrs.frozen
class Malformed:
    """Stands in for a record that cannot be read. It is counted, and left out of snapshots."""

    reason: str


def as_offered(value: Any) -> Any:
    """Return a backend's value as watchers get it.

    An instance with a wildcard host becomes `Malformed`, since a caller would dial itself.
    """
    if type(value) is Instance and value.host[0] in "0:" and is_wildcard(value.host):
        return Malformed(f"its host is {value.host}, which no other host can dial")
    return value


def encode_record(record: Record) -> bytes:
    """Encode a record as Go's `naming/endpoints` does, with our fields where Go ignores them."""
    instance = record.instance
    ours: dict[str, object] = {
        "v": FORMAT_VERSION,
        "tags": instance.tags,
        "meta": dict(sorted(instance.meta.items())),
        "weight": instance.weight,
        "draining": instance.draining or record.drain is not None,
        "owner": record.owner,
        "incarnation": str(record.incarnation),  # too large for readers that only have floats
    }
    if instance.ports:
        ours["ports"] = dict(sorted(instance.ports.items()))
    if record.drain:
        ours["drain"] = {**attrs.asdict(record.drain), "also_own": instance.draining}
    if record.acknowledged is not None:
        ours["ack"] = record.acknowledged
    try:
        return msgspec.json.encode(
            {"Op": 0, "Addr": instance.address, "Metadata": None, "discovery": ours}
        )
    except UnicodeEncodeError as error:
        raise ConfigError(f"{instance.id!r} has a tag or meta that is not valid text") from error


class _OwnFields(msgspec.Struct, forbid_unknown_fields=True, frozen=True, gc=False):
    v: int = FORMAT_VERSION
    tags: tuple[str, ...] = ()
    meta: dict[str, str] = {}
    weight: int = 1
    draining: bool = False
    owner: str | None = None
    incarnation: str = ""
    ack: bool = False
    ports: dict[str, int] | None = None


class _Usual(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual shape of a value: what `encode_record` writes, or Go's without metadata."""

    Addr: str
    Op: Literal[0] = 0
    Metadata: None = None
    discovery: _OwnFields = _OwnFields()


_decode_usual = msgspec.json.Decoder(_Usual).decode
_USUAL_DEPTH = 3
_NO_PORTS: dict[str, int] = {}
_DOWN = {
    "maintenance",
    "disabled",
    "inactive",
    "failed",
    "failing",
    "dead",
    "terminating",
    "down",
    "out_of_service",
    "critical",
    "unhealthy",
    "offline",
    "stopped",
    "starting",
    "draining",
}
_SWITCHES = {  # fields, and their values that mean "off"
    **dict.fromkeys(
        ("enable", "enabled", "healthy", "active"), frozenset({"false", "0", "no", "off", "f"})
    ),
    **dict.fromkeys(("status", "state", "health"), frozenset(_DOWN)),
    "disabled": frozenset({"true", "1", "yes", "on", "t"}),
}


def decode_instance(name: str, id: str, value: bytes, max_depth: int = 32) -> Instance | Malformed:
    """Read our own format, Go's, a bare `host:port`, or an object with a host and a port."""
    try:
        usual = _decode_usual(value)
        host, _, port = usual.Addr.rpartition(":")
        ours = usual.discovery
        plain = port.isdigit() and port.isascii() and len(port) < 6 and ":" not in host
        if plain and max_depth >= _USUAL_DEPTH:
            fields = ours.tags, ours.meta, ours.weight, ours.draining, ours.ports or _NO_PORTS
            return decoded_instance(name, host, int(port), id, *fields)
    except (ValueError, msgspec.DecodeError):
        pass
    return decode_with(_instance, name, id, value, max_depth)


def decode_with(
    read: Callable[[str, str, Document], Instance], name: str, id: str, value: bytes, max_depth: int
) -> Instance | Malformed:
    """Decode any value with `read`. The fast path in `decode_instance` must agree with this."""
    try:
        document = _document(value)
        if value.count(b"{") + value.count(b"[") > max_depth and _depth(document) > max_depth:
            raise ValueError(f"it is nested deeper than max_record_depth={max_depth}")
        return read(name, id, document)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return Malformed(str(error)[:200])


def decode_record(name: str, id: str, value: bytes) -> Record | None:
    """Decode a record that this library wrote in a format that it may rewrite, or return None."""
    try:
        document = _document(value)
        ours = document["discovery"]
        if ours["v"] != FORMAT_VERSION:
            return None
        instance, drain = _instance(name, id, document), None
        if order := ours.get("drain"):
            instance = attrs.evolve(instance, draining=order["also_own"])
            drain = Drain(str(order["by"]), str(order["reason"]))
        incarnation, owner = int(ours["incarnation"]), ours["owner"]
        return Record(instance, incarnation, owner, drain=drain, acknowledged=ours.get("ack"))
    except (ValueError, KeyError, TypeError, msgspec.DecodeError, RecursionError):
        return None


def _document(value: bytes) -> dict[str, Any]:
    value = value.removeprefix(codecs.BOM_UTF8).strip()
    if not value:
        raise ValueError("the value is empty")
    document = msgspec.json.decode(value) if value[0] in b'{"' else value.decode()
    return {"Addr": document} if isinstance(document, str) else document


def _depth(document: object) -> int:
    depth, level = 0, [document]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def _instance(name: str, id: str, document: dict[str, Any]) -> Instance:
    if framework := recognise(document):
        return framework.read(name, id, document)
    fields = {key.lower(): value for key, value in document.items() if value is not None}
    if (operation := _word(fields.get("op") or 0)) in ("1", "delete"):
        raise ValueError("it is a Go naming record of a deletion")
    if operation not in ("0", "add") and "addr" in fields:
        raise ValueError(f"its Op is {operation!r}, which is neither 0 nor 1")
    host = fields.get("addr") or fields.get("host") or fields.get("address")
    if host == fields.get("address") and fields.get("ip") and "port" in fields:
        host = fields["ip"]  # with an `ip`, `address` may be a name that only that host knows
    if not isinstance(host, str):
        raise ValueError("it has no Addr, host or address")
    port = whole(fields.get("port"))
    host, own_port = split_address(host, None if port is None else 0)
    extras = fields.get("discovery", fields)
    if not isinstance(extras, dict):
        raise ValueError("its 'discovery' field is not an object")
    weight = whole(extras.get("weight", 1))
    idle = weight == 0  # other software uses weight 0 for "send nothing here"
    draining = parse_flag("draining", whole(extras.get("draining") or False))
    return Instance(
        name,
        host,
        own_port or port,
        id=id,
        tags=extras.get("tags", ()),
        meta=text_values(extras.get("meta") or fields.get("metadata")),
        weight=1 if idle else weight,
        draining=idle or _is_switched_off(fields) or draining,
        ports=named_ports({"https": fields.get("sslport")}) | named_ports(extras.get("ports")),
    )


def _is_switched_off(fields: dict[str, Any]) -> bool:
    """Whether one of the flags that other software uses says to send it no traffic."""
    return any(_word(fields[key]) in _SWITCHES[key] for key in fields.keys() & _SWITCHES.keys())


def _word(value: object) -> str:
    """Normalize a value for comparison, so that 0, 0.0 and "0" match, as do "DOWN" and "down"."""
    return str(whole(value)).strip().lower()
