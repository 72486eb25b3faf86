"""Checks that refuse what Consul cannot store or address, before anything is sent."""

import re

from discovery.backend import ConfigError, Record

from .services import META_PREFIX, OWN_META_PAIRS, own_meta

MAX_META_PAIRS = 64 - OWN_META_PAIRS
MAX_META_VALUE = 512
MAX_KEY = 4096  # bytes of name and id, which go into each heartbeat's URL and each check's id
_META_KEY = re.compile(r"[A-Za-z0-9_-]{1,128}")


def check_path(text: str, what: str) -> None:
    """Refuse text that Consul would normalize to another path, even if it is percent-encoded."""
    segments = text.split("/")
    if "" in segments[:-1] or "." in segments or ".." in segments:
        raise ConfigError(
            f"Consul cannot address the {what} {text!r}: it must not start with '/', nor have"
            " '//', or '.' or '..' between slashes"
        )
    if not text.isprintable():
        raise ConfigError(f"Consul cannot address the {what} {text!r}: it is not printable text")


def check_service(name: str) -> None:
    if len(name.encode(errors="replace")) > MAX_KEY:
        raise ConfigError(f"on Consul, a service's name may have up to {MAX_KEY} bytes")
    check_path(name, "service name")


def check_record(record: Record) -> None:
    instance = record.instance
    check_service(instance.name)
    if len("".join(record.key).encode(errors="replace")) > MAX_KEY:
        raise ConfigError(f"on Consul, a name and an id may have up to {MAX_KEY} bytes together")
    if len(instance.meta) > (room := MAX_META_PAIRS - bool(instance.ports)):
        raise ConfigError(f"Consul has room for {room} meta entries, not more")
    if len(own_meta(record).get(META_PREFIX + "ports", "")) > MAX_META_VALUE:
        raise ConfigError(f"the named ports take more than Consul's {MAX_META_VALUE} bytes")
    for text in (instance.id, *instance.tags, *instance.meta.values(), record.owner or ""):
        if re.search("[\ud800-\udfff]", text):
            raise ConfigError(f"Consul cannot store {text!r}: it is not valid text")
    for key, value in instance.meta.items():
        if not _META_KEY.fullmatch(key) or key.startswith(("consul-", META_PREFIX)):
            raise ConfigError(
                f"Consul cannot store the meta key {key!r}: use up to 128 letters, digits, '_'"
                f" and '-', and start with neither 'consul-' nor {META_PREFIX!r}"
            )
        if len(value.encode()) > MAX_META_VALUE:
            raise ConfigError(f"the meta value of {key!r} is over Consul's {MAX_META_VALUE} bytes")
    if len((record.owner or "").encode()) > MAX_META_VALUE:
        raise ConfigError(f"the owner's name is over Consul's {MAX_META_VALUE} bytes")
