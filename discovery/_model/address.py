"""Parsing and formatting of `host:port`."""

import ipaddress
import re

from .errors import ConfigError

is_host_name = re.compile(r"[\w.-]{1,253}").fullmatch


def check_host(host: object) -> str:
    """Return a host name or IP address, without brackets, that is safe to put in a URL."""
    if isinstance(host, str):
        if is_host_name(host):
            return host
        bare = host[1:-1] if host[:1] + host[-1:] == "[]" else host
        address, percent, zone = bare.partition("%")
        if _is_ipv6(address) and (not percent or is_host_name(zone)):
            return bare
    raise ConfigError(f"{host!r} is not a host name or IP address")


def check_port(port: object) -> int:
    """Return a port that was given as a number or as digits."""
    if isinstance(port, str) and re.fullmatch(r"\s*[0-9]{1,5}\s*", port):
        port = int(port)
    if type(port) is not int or not 0 < port < 65536:
        raise ConfigError(f"{port!r} is not a port: use a whole number from 1 to 65535")
    return port


def split_address(text: str, default_port: int | None = None) -> tuple[str, int]:
    """Split `host:port` or `[::1]:port`. The port may be missing if there is a default."""
    text = text.strip()
    if "://" in text:  # the error does not quote the URL, which may have a password
        raise ConfigError("the address is a URL: write only host:port")
    host, colon, port = text.rpartition(":")
    if port.isdecimal() and _is_ipv6(host):
        raise ConfigError(f"{text!r} is ambiguous: put IPv6 in brackets, as in [{host}]:{port}")
    if colon and not text.endswith("]") and not _is_ipv6(text):
        if ":" in host and not host.startswith("["):
            raise ConfigError(f"{text!r} is not host:port (write IPv6 as [::1]:8000)")
        return check_host(host), check_port(port)
    if default_port is None:
        raise ConfigError(f"{text!r} has no port: write host:port, or [::1]:8000 for IPv6")
    return check_host(text), default_port


def join_address(host: str, port: int) -> str:
    """Format `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_ipv6(text: str) -> bool:
    if text.count(":") < 2:
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
