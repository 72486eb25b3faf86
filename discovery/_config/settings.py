"""A client's options, checked, from its arguments and its URL."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import attrs

from .._model import (
    ConfigError,
    Instance,
    Refused,
    check_callable,
    parse_count,
    parse_flag,
    parse_seconds,
    parse_text,
)
from .url import Url

T = TypeVar("T")

_ALIASES = {"dc": "datacenter", "ns": "namespace"}  # as in Consul's own URLs


def _folder(name: str, value: object) -> str | None:
    path = parse_text(name, value)
    return os.path.abspath(os.path.expanduser(path)) if path else None


def parse_share(name: str, value: object) -> bool | str:
    """Read `share=` as a flag or a directory.

    A word without a slash is read as a flag, since it is more likely a mistyped flag than a path.
    """
    text = parse_text(name, value)
    if isinstance(value, os.PathLike) or "/" in text or not text:
        return _folder(name, value) or False
    try:
        return parse_flag(name, text)
    except ConfigError:
        raise ConfigError(
            f"{name} must be true, false or a directory such as /run/discovery, not {text!r}"
        ) from None


def _function(name: str, value: object) -> object:
    check_callable(value, name)
    return value


_COMMON: dict[str, Callable[[str, object], Any]] = {
    "ttl": functools.partial(parse_seconds, minimum=0.1),
    "audit_interval": functools.partial(parse_seconds, minimum=0.1),
    "ready_timeout": parse_seconds,
    "cache_dir": _folder,
    "cache_max_age": parse_seconds,
    "max_record_bytes": parse_count,
    "max_record_depth": parse_count,
    "max_entries": parse_count,
    "max_bytes": parse_count,
    "decode": _function,
    "share": parse_share,
    "advertise": parse_text,
}


@attrs.frozen(kw_only=True)
class Settings:
    """A client's checked options. `options` holds those that the backend declares, as text."""

    url: Url
    options: Mapping[str, str] = attrs.field(repr=False)
    ttl: float = 10.0
    audit_interval: float = 60.0
    ready_timeout: float = 5.0
    cache_dir: str | None = None
    cache_max_age: float = 86400.0
    max_record_bytes: int = 2**20
    max_record_depth: int = 32
    max_entries: int = 1_000_000
    max_bytes: int = 512 * 2**20
    decode: Callable[[str, str, bytes], Instance | None] | None = None
    share: bool | str = False
    """Whether watches go through the host's relay, or the directory of its socket."""
    advertise: str | None = None

    @property
    def period(self) -> float:
        """Seconds between heartbeats, and between proofs."""
        return self.ttl / 4

    @property
    def timeout(self) -> float:
        """The seconds that one request may take. One period and two timeouts fit into `ttl`."""
        return self.ttl / 3

    def check_size(self, subject: object, *, entries: int = 0, size: int = 0) -> None:
        """Raise `Refused` if a watch is over a limit."""
        for name, amount in (("max_entries", entries), ("max_bytes", size)):
            if amount > getattr(self, name):
                raise Refused(
                    f"{subject} is over {name}={getattr(self, name)}: watch less, or raise {name}"
                )


def is_common(option: str) -> bool:
    """Whether the option means the same for every backend."""
    return option in _COMMON


def takes_option(option: str, declared: Collection[str]) -> bool:
    return is_common(option) or option in declared or _ALIASES.get(option) in declared


def resolve_settings(
    url: Url, arguments: Mapping[str, object], declared: Collection[str]
) -> Settings:
    """Merge the URL's options with the arguments, which win. None and "" count as not given."""
    known = sorted({*_COMMON, *declared})
    url = attrs.evolve(url, query=_unaliased(url.query, known))
    arguments = _unaliased(arguments, known)
    for name in (*url.query, *arguments):
        if name not in known and (name in url.query or arguments[name] is not None):
            import difflib  # late, since only a mistake needs it

            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise ConfigError(f"{url.backend}:// has no option {name!r}. {hint}")
    for name in url.query:
        if other := next((each for each in known if each in url.swallowed.get(name, ())), None):
            raise ConfigError(
                f"in the registry URL, {other}= has become a part of {name}: separate options with"
                " '&', or percent-encode the value"
            )
    given: dict[str, Any] = {}
    for name, value in (*url.query.items(), *arguments.items()):
        value = parse_text(name, value) if isinstance(value, str) else value
        if value is not None and value != "":
            given[name] = value
    return Settings(
        url=url,
        options={name: parse_text(name, given[name]) for name in declared if name in given},
        **{name: read(name, given[name]) for name, read in _COMMON.items() if name in given},
    )


def _unaliased(given: Mapping[str, T], known: Collection[str]) -> dict[str, T]:
    options = dict(given)
    for alias, name in _ALIASES.items():
        if name in known and alias not in known and (value := options.pop(alias, None)):
            if options.get(name) not in (None, "", value):
                raise ConfigError(f"{alias} and {name} are the same option: give only one")
            options[name] = value
    return options
