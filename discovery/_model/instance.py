"""One running copy of a service."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import attrs

from .address import check_host, check_port, is_host_name, join_address
from .arguments import parse_count
from .errors import ConfigError
from .pickling import Pickled

MAX_WEIGHT = 65535  # the limit of Consul and of DNS SRV records


class _Meta(dict[str, Any]):
    """A dict that cannot change, so that snapshots can be shared, pickled and dumped as JSON."""

    __slots__ = ()
    __module__ = "discovery._instance"  # pickles from every release name this module

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("an instance's meta and ports are read-only: copy them with dict(...)")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Meta, (dict(self),)


_NO_META = _Meta()

is_port_name = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch


def check_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{what} must be a non-empty string, not {value!r}")
    return value


def check_service_name(name: str) -> str:
    """Check the name, and strip whitespace around it, which is easy to miss in a settings file."""
    return check_name(name.strip() if isinstance(name, str) else name, "a service name")


def check_tags(tags: Iterable[str]) -> tuple[str, ...]:
    if isinstance(tags, Iterable) and not isinstance(tags, str | bytes | Mapping):
        result = tuple(tags)
        if all(isinstance(tag, str) for tag in result):
            return tuple(sorted(result)) if isinstance(tags, set | frozenset) else result
    raise ConfigError(f"tags must be a list of strings, such as ['v2'], not {tags!r}")


def check_meta(meta: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(meta, Mapping):
        raise ConfigError(f"meta must be a dict of strings, not {type(meta).__name__}")
    for key, value in meta.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ConfigError(f"meta keys and values must be strings: convert the entry {key!r}")
    return _Meta(meta) if meta else _NO_META


def check_ports(ports: Mapping[str, int]) -> Mapping[str, int]:
    if not isinstance(ports, Mapping):
        raise ConfigError(f"ports must be a dict, such as {{'grpc': 9000}}, not {ports!r}")
    for name in ports:
        check_port_name(name)
    return _Meta({name: check_port(port) for name, port in ports.items()}) if ports else _NO_META


def check_port_name(name: object) -> str:
    if not isinstance(name, str) or not is_port_name(name):
        raise ConfigError(
            f"{name!r} cannot name a port: use up to 64 letters, digits, '_', '.' and '-'"
        )
    return name


def _weight(weight: int | str) -> int:
    return parse_count("weight", weight, MAX_WEIGHT)


def _draining(draining: bool) -> bool:
    if not isinstance(draining, bool):
        raise ConfigError(f"draining must be True or False, not {draining!r}")
    return draining


def _id(id: str) -> str:
    return check_name(id, "an instance's id")


@attrs.frozen(getstate_setstate=False)
class Instance(Pickled):
    """Where one copy of the service `name` listens.

    `id` distinguishes it from the service's other instances, and defaults to `host:port`. A
    `draining` instance is listed, but never selected. `ports` maps names to its additional ports.
    """

    name: str = attrs.field(converter=check_service_name)
    host: str = attrs.field(converter=check_host)
    port: int = attrs.field(converter=check_port)
    id: str = attrs.field(
        kw_only=True,
        converter=_id,
        default=attrs.Factory(lambda self: self.address, takes_self=True),
    )
    tags: tuple[str, ...] = attrs.field(kw_only=True, converter=check_tags, default=())
    meta: Mapping[str, str] = attrs.field(kw_only=True, converter=check_meta, default=_NO_META)
    weight: int = attrs.field(kw_only=True, converter=_weight, default=1)
    draining: bool = attrs.field(kw_only=True, converter=_draining, default=False)
    ports: Mapping[str, int] = attrs.field(kw_only=True, converter=check_ports, default=_NO_META)

    @property
    def address(self) -> str:
        """`host:port`, ready to be put in a URL."""
        return join_address(self.host, self.port)


class _Draft(Instance):
    """An `Instance` that is not frozen yet.

    Filling one in and then changing its class decodes a record about 15% faster than setting a
    frozen instance's slots through their descriptors does.
    """

    __slots__ = ()
    __init__ = object.__init__
    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__


def decoded_instance(
    name: str,
    host: str,
    port: int,
    id: str,
    tags: tuple[str, ...],
    meta: Mapping[str, str],
    weight: int,
    draining: bool,
    ports: Mapping[str, int] = _NO_META,
) -> Instance:
    """Make an `Instance` about four times as fast as its constructor does.

    Use it in a decoder whose parser has already checked the types. Only the values are checked.
    """
    if not (name and id and 0 < port < 65536 and 0 < weight <= MAX_WEIGHT and is_host_name(host)):
        return Instance(
            name,
            host,
            port,
            id=id,
            tags=tags,
            meta=meta,
            weight=weight,
            draining=draining,
            ports=ports,
        )
    draft: Any = _Draft()
    draft.name, draft.host, draft.port = name, host, port
    draft.id, draft.weight, draft.draining = id, weight, draining
    draft.tags, draft.meta = _shared_labels(tags, *meta.items())
    draft.ports = _shared_ports(*ports.items()) if ports else _NO_META
    draft.__class__ = Instance
    return draft  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _shared_labels(tags: tuple[str, ...], *meta: tuple[str, str]) -> tuple[tuple[str, ...], _Meta]:
    """Cache tags and meta, so that the many instances with the same labels share one copy."""
    return tags, _Meta(meta)


@functools.lru_cache(maxsize=256)
def _shared_ports(*ports: tuple[str, int]) -> Mapping[str, int]:
    return check_ports(dict(ports))


def plain_fields(instance: Instance) -> dict[str, Any]:
    """Return the instance's constructor arguments as a dict for JSON, without an empty `ports`."""
    return attrs.asdict(instance, recurse=False, filter=lambda f, v: v or f.name != "ports")
