"""What can be watched, and the form in which a backend reports on it."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import attrs

# A target's `kind` is part of its cache file's name and of its metrics, so it must never change.


@attrs.frozen
class Service:
    """The instances of one service. Values are `Instance`."""

    kind: ClassVar[str] = "service"
    name: str

    def __str__(self) -> str:
        return f"service {self.name!r}"


@attrs.frozen
class Prefix:
    """The keys that start with `prefix`. Values are bytes."""

    kind: ClassVar[str] = "prefix"
    prefix: str

    def __str__(self) -> str:
        return f"prefix {self.prefix!r}"


@attrs.frozen
class Members:
    """The registry's own servers. A backend is asked for them by `Connection.members`."""

    kind: ClassVar[str] = "members"

    def __str__(self) -> str:
        return "the list of members"


@attrs.frozen(eq=False)
class Configuration:
    """Prefixes that are parsed into one value. No two are equal, since each has its own parser."""

    kind: ClassVar[str] = "configuration"
    prefixes: str

    def __str__(self) -> str:
        return f"configuration {self.prefixes!r}"


Target = Service | Prefix
Watched = Target | Members | Configuration


class Entry(NamedTuple):
    key: str
    value: Any
    """An `Instance` for a service or bytes for a prefix, a `Malformed`, or None for a deletion."""
    version: int = 0
    """The revision that last wrote the key. An audit without values compares these."""


class Batch(NamedTuple):
    """The entries that one revision changed or, if `complete`, all entries at that revision."""

    revision: int
    entries: Sequence[Entry]
    complete: bool = False
    sizes: Sequence[int] = ()
    """The bytes that each entry adds to a full read, for `max_bytes`. If this is empty, only values
    that are bytes count towards that limit."""
    context: Any = None
    """Any immutable value of the backend's own. The core hands it back as `Position.context`."""
