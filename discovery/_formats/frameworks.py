"""Other frameworks' keys and values in etcd. docs/formats.md has the sources."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qs, urlsplit

import attrs

from .._model import MAX_WEIGHT, Instance, is_port_name, parse_flag, split_address

Document = dict[str, Any]


@attrs.frozen
class Framework:
    """How a framework stores instances. Its keys are `<root><name><infix><id>`.

    `read` turns a name, an id and a JSON value into an instance, or raises `ValueError`.
    """

    root: str
    read: Callable[[str, str, Document], Instance]
    infix: str = "/"
    spell: Callable[[str], str] = str
    """Turns a service's name into the form that the framework uses in keys."""


def whole(number: Any) -> Any:
    """Turn 8000.0 and "8000", as some writers have them, into an int. Return others unchanged."""
    if isinstance(number, str) and (
        digits := re.fullmatch(r"\s*(-?[0-9]{1,18})(\.0*)?\s*", number)
    ):
        return int(digits[1])
    return int(number) if isinstance(number, float) and number.is_integer() else number


def text_values(meta: object) -> dict[str, str]:
    """Return metadata as strings, with other values as JSON text. A non-object gives `{}`."""
    if not isinstance(meta, dict):
        return {}
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in meta.items()
    }


def named_ports(ports: object) -> dict[str, int]:
    """Return the valid named ports. Bad ones are dropped, so that they do not hide the instance."""
    numbers = {key: whole(port) for key, port in ports.items()} if isinstance(ports, dict) else {}
    return {
        key: port
        for key, port in numbers.items()
        if is_port_name(key) and type(port) is int and 0 < port < 65536
    }


def _field(document: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = default if document.get(name) is None else document[name]
    if kind is bool:
        return parse_flag(name, whole(value))
    value = whole(value) if kind is int else value
    if type(value) is not kind:
        raise ValueError(f"its {name!r} is missing, or is not of the type {kind.__name__}")
    return value


def _weight(weight: int, default: int) -> int:
    return min(weight, MAX_WEIGHT) if weight > 0 else default


def _versioned(document: Document, *metadata: object) -> dict[str, str]:
    meta = {key: value for each in metadata for key, value in text_values(each).items()}
    if version := _field(document, "version", str, ""):
        meta["version"] = version
    return meta


def _go_zero(name: str, id: str, document: Document) -> Instance:
    if not id.rpartition("/")[2].isdecimal():
        raise ValueError("its key does not end in a decimal lease id, so it may be a lock's")
    host, port = split_address(_field(document, "Addr", str))
    return Instance(name, host, port, id=id, ports={"grpc": port})


def _kratos(name: str, id: str, document: Document) -> Instance:
    if (other := _field(document, "name", str, name)) != name:
        raise ValueError(f"it belongs to the service {other!r}")
    endpoints: dict[str, tuple[str, int]] = {}
    for url in (urlsplit(str(each)) for each in _field(document, "endpoints", list)):
        secure = parse_qs(url.query).get("isSecure", [""])[0].lower() in ("1", "t", "true")
        scheme = f"{url.scheme}s" if secure and url.scheme in ("http", "grpc") else url.scheme
        if url.hostname and (port := url.port or {"http": 80, "https": 443}.get(scheme)):
            endpoints.setdefault(scheme, (url.hostname, port))
    if not endpoints:
        raise ValueError("it has no endpoint with a host and a port")
    main = next(each for each in ("http", "https", *endpoints) if each in endpoints)
    host, port = endpoints[main]
    meta = _versioned(document, document.get("metadata"))
    weight = int(text) if re.fullmatch("[+-]?[0-9]{1,18}", text := meta.get("weight", "")) else 100
    ports = named_ports({scheme: at[1] for scheme, at in endpoints.items() if at[0] == host})
    if main in ("https", "grpcs"):
        meta["secure"] = "true"
    fields: dict[str, Any] = {"weight": _weight(weight, 1), "draining": weight <= 0}
    return Instance(name, host, port, id=id, meta=meta, ports=ports, **fields)


def _go_micro(name: str, id: str, document: Document) -> Instance:
    nodes = _field(document, "nodes", list)
    if len(nodes) != 1 or not isinstance(nodes[0], dict):
        raise ValueError(f"it has {len(nodes)} nodes, where go-micro writes one")
    host, port = split_address(_field(nodes[0], "address", str))
    meta = _versioned(document, document.get("metadata"), nodes[0].get("metadata"))
    ports = named_ports({meta.get("protocol", ""): port})
    return Instance(name, host, port, id=id, meta=meta, ports=ports)


def _kitex(name: str, id: str, document: Document) -> Instance:
    if not (network := _field(document, "network", str, "") or "tcp").startswith("tcp"):
        raise ValueError(f"its network is {network!r}")
    host, _, port = _field(document, "address", str).rpartition(":")  # IPv6 has no brackets
    weight = _weight(_field(document, "weight", int, 0), 10)
    return Instance(name, host, port, id=id, weight=weight, meta=text_values(document.get("tags")))


def _dubbo_go(name: str, id: str, document: Document) -> Instance:
    meta, ports = text_values(document.get("Metadata")), {}
    with contextlib.suppress(ValueError, TypeError, KeyError):
        endpoints = json.loads(meta["dubbo.endpoints"])
        ports = named_ports({str(each["protocol"]): each["port"] for each in endpoints})
    return Instance(
        name,
        _field(document, "Host", str),
        _field(document, "Port", int),
        id=id,
        tags=[tag] if (tag := _field(document, "Tag", str, "")) else [],
        meta=meta,
        ports=ports,
        weight=_weight(_field(document, "Weight", int, 0), 100),
        draining=not all(_field(document, flag, bool, True) for flag in ("Enable", "Healthy")),
    )


def _osprey(name: str, id: str, document: Document) -> Instance:
    host = _field(document, "ip", str, "") or _field(document, "address", str)
    port = _field(document, "port", int)
    return Instance(
        name,
        host,
        port,
        id=id,
        meta=text_values(document.get("metadata")),
        ports=named_ports({"grpc": port + 1}) | named_ports(document.get("ports")),
        draining=_field(document, "draining", bool, False),
    )


FRAMEWORKS = {
    "go-zero": Framework("", _go_zero),
    "kratos": Framework("/microservices/", _kratos),
    "go-micro": Framework("/micro/registry/", _go_micro, spell=lambda name: name.replace("/", "-")),
    "kitex": Framework("kitex/registry-etcd/", _kitex),
    "dubbo-go": Framework("/services/", _dubbo_go),
    "osprey": Framework("/discovery/", _osprey, infix="/instances/"),
}


_SHAPES = {  # the fields that a framework's value must have, and the others that it may
    "dubbo-go": (
        {"Host", "Port", "Enable", "Healthy"},
        {
            "ID",
            "ServiceName",
            "Weight",
            "Metadata",
            "ServiceMetadata",
            "Address",
            "GroupName",
            "Tag",
        },
    ),
    "osprey": ({"address", "port", "id_override"}, {"name", "ip", "ports", "metadata", "draining"}),
    "kitex": ({"address", "weight", "tags"}, {"network"}),
}


def recognise(document: Document) -> Framework | None:
    """Return the framework that wrote this value, if the default decoder would misread it."""
    if not isinstance(document.get("tags"), list):
        for name, (needed, optional) in _SHAPES.items():
            if needed <= document.keys() <= needed | optional:
                return FRAMEWORKS[name]
    return None
