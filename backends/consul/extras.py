"""The parts of a service that only other software writes: tagged addresses, and a proxy."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from discovery.toolkit import join_address

_is_port_name = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_is_consuls_own = re.compile(r"(lan|wan)(_ipv[46])?|consul-virtual.*").fullmatch


class _Tagged(msgspec.Struct, rename="pascal", gc=False):
    address: str = ""
    port: int = 0


class _Proxy(msgspec.Struct, rename="pascal", gc=False):
    destination_service_name: str = ""


_decode_tagged = msgspec.json.Decoder(dict[str, _Tagged] | None).decode
_decode_proxy = msgspec.json.Decoder(_Proxy | None).decode


def destination(proxy: msgspec.Raw) -> str:
    """Return the name of the service that a sidecar proxy belongs to."""
    return str((_decode_proxy(proxy) or _Proxy()).destination_service_name)


def can_name(name: str, port: int) -> bool:
    return bool(_is_port_name(name)) and 0 < port < 65536


def read_tagged(raw: msgspec.Raw, host: str) -> tuple[dict[str, int], dict[str, str]]:
    """Turn tagged addresses into named ports if they are on `host`, and otherwise into meta."""
    ports, meta = {}, {}
    for tag, tagged in (_decode_tagged(raw) or {}).items():
        there = _host_in(tagged.address) or host
        if there.lower() != host.lower():
            meta[f"address.{tag}"] = join_address(there, tagged.port) if tagged.port else there
        elif not _is_consuls_own(tag) and can_name(tag, tagged.port):
            ports[tag] = tagged.port
    return ports, meta


def kratos_weight(tagged: msgspec.Raw, meta: Mapping[str, str]) -> int | None:
    """Return the weight that the Kratos framework keeps in the meta, or None for other software."""
    # Only Kratos writes URLs as tagged addresses.
    if b"://" not in bytes(tagged):
        return None
    text = meta.get("weight", "")
    return min(int(text), 65535) if re.fullmatch("[+-]?[0-9]{1,18}", text) else 100


def _host_in(address: str) -> str | None:
    """Return an address's host. The Kratos framework writes a whole URL instead of a host."""
    try:
        return urlsplit(address).hostname if "://" in address else address
    except ValueError:
        return address
