"""The interface between the core and a registry. docs/backends.md is the guide to it.

A backend translates a protocol and nothing more: it never retries, sleeps or starts a thread.
Every request ends within `settings.timeout`, and fails with one of the errors exported here.
"""

import abc
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import attrs

from ._errors import (
    AccessDenied,
    ConfigError,
    HistoryGone,
    Overloaded,
    Refused,
    SessionExpired,
    Unavailable,
)
from ._layout import Layout
from ._member import Roster
from ._records import Key, Malformed, Record, decode_record, encode_record
from ._settings import Settings
from ._target import Batch, Entry, Prefix, Service, Target
from ._url import Endpoint, parse_endpoints

__all__ = [
    "AccessDenied",
    "AgentConnection",
    "Backend",
    "Batch",
    "ConfigError",
    "Connection",
    "Endpoint",
    "Entry",
    "HistoryGone",
    "Key",
    "Layout",
    "Listing",
    "Malformed",
    "Overloaded",
    "Position",
    "Prefix",
    "Record",
    "Refused",
    "Roster",
    "Service",
    "SessionExpired",
    "Settings",
    "Stream",
    "Target",
    "Unavailable",
    "decode_record",
    "encode_record",
]


class Position(NamedTuple):
    """What a watch holds."""

    revision: int
    snapshot: Mapping[str, Any]
    size: int
    """The number of keys, malformed ones included."""


@attrs.frozen
class Listing:
    """What the registry holds under an instance's name and id."""

    record: Record | None
    """None if something other than this library wrote it."""
    alive: bool
    """Whether a session or a heartbeat vouches for it."""
    session: str | None = None
    version: int = 0


class Stream(abc.ABC):
    """The changes to one target, in order, for as long as the connection lasts."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]:
        """Block for each batch. This alone has no deadline: the core's proofs stand in for one."""

    @abc.abstractmethod
    def close(self) -> None:
        """Make the iterator end or raise at once. Called from any thread, maybe repeatedly."""


class Connection(abc.ABC):
    """The way to one endpoint, used by several threads at once."""

    has_one_revision: ClassVar[bool] = False
    """Whether a probe's result holds for every target, so that watches can share it."""

    # Watching

    @abc.abstractmethod
    def read(self, target: Target) -> Batch:
        """The complete state, as a quorum has it now. Denied must never look like empty."""

    @abc.abstractmethod
    def follow(self, target: Target, revision: int) -> Stream:
        """What happens after `revision`, as deltas or as complete states. Does not block."""

    def probe(self, target: Target) -> int:
        """From a quorum, a revision at or after the target's latest change."""
        return self.read(target).revision

    def confirm(self, target: Target, position: Position) -> int | None:
        """The current revision if, by a quorum, the target is still as `position` has it."""
        batch = self.read(target)
        values = {key: value for key, value, _ in batch.entries if not isinstance(value, Malformed)}
        return batch.revision if values == dict(position.snapshot) else None

    def audit(self, target: Target, revision: int, *, values: bool) -> Batch:
        """The complete state at `revision`, or the current one if the registry keeps no history.

        Unless `values` is set, the entries of a batch at `revision` may have None for a value.
        The core then compares their versions.
        """
        return self.read(target)

    def members(self, timeout: float) -> Roster:
        """The registry's servers. Polled twice a second; each request gets only `timeout`."""
        raise Refused("this kind of registry cannot list its members")

    def version(self) -> tuple[str, str | None]:
        """The server's version, and what an operator should know about it."""
        raise Refused("this kind of registry does not tell its version")

    # Keys

    @abc.abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abc.abstractmethod
    def delete(self, key: str) -> None: ...

    # Sessions

    @abc.abstractmethod
    def open_session(self) -> str:
        """Start a session that lasts `settings.ttl`, or the registry's minimum."""

    @abc.abstractmethod
    def renew_session(self, session: str) -> None:
        """Raises `SessionExpired` if the registry no longer knows it."""

    @abc.abstractmethod
    def close_session(self, session: str) -> None: ...

    def ping(self) -> None:
        """Get an answer from a quorum. It replaces renewals for a client that has no session."""
        self.probe(Prefix("discovery-ping"))

    # Registration

    @abc.abstractmethod
    def listings(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """What is registered under those of the (name, id) pairs that exist."""

    @abc.abstractmethod
    def all_listings(self) -> dict[Key, Listing]:
        """Everything that is registered, so that a registrar can find its owner's records."""

    def attached(self, session: str) -> Collection[Key]:
        """The records that the session keeps alive, so that none outlives its registration."""
        return ()

    @abc.abstractmethod
    def publish(self, record: Record, session: str | None, replacing: Listing | None) -> bool:
        """Write a record that lasts as long as the session. Raises `SessionExpired`.

        Return False, and write nothing, if what is there is no longer `replacing`.
        """

    @abc.abstractmethod
    def withdraw(self, key: Key, listing: Listing) -> None:
        """Remove the record, unless it has been replaced since `listing` was read."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything, and make calls that are under way raise `Unavailable` at once."""


class AgentConnection(Connection):
    """To a registry like Consul, where a record is held by one endpoint, its agent.

    There it lives by heartbeats, not by a session, and `listings` is only the agent's view.
    """

    @abc.abstractmethod
    def heartbeat(self, record: Record) -> None:
        """Keep a record alive for another `ttl`. Raises `SessionExpired` if it is gone."""

    @abc.abstractmethod
    def catalog(self, keys: Collection[Key]) -> dict[Key, Listing]:
        """This agent's records as other clients see them, from a quorum."""

    @abc.abstractmethod
    def evict(self, record: Record) -> None:
        """Take other agents' copies that `record.covers` out of the catalog."""


class Backend(abc.ABC):
    """A kind of registry. Its entry point in `discovery.backends` is named after its scheme."""

    default_port: ClassVar[int] = 0
    transports: ClassVar[Collection[str]] = ("http",)
    """What may follow the `+` in the scheme."""
    options: ClassVar[Collection[str]] = ()
    """The options that it takes beside the common ones."""
    scope_options: ClassVar[Collection[str]] = ()
    """Those of them that decide which data is seen."""
    takes_login: ClassVar[bool] = False
    """Whether the URL may have `user:password@`."""

    def __init__(self, settings: Settings, default_transport: str = "http") -> None:
        """Check the settings, raising `ConfigError`. No network is touched."""
        self.settings = settings
        url = settings.url
        if url.username is not None and not self.takes_login:
            raise ConfigError(f"{url.backend}:// takes no user or password in its URL")
        self.endpoints = parse_endpoints(
            url.hosts or "127.0.0.1",
            url.backend,
            url.transport,
            self.default_port,
            default_transport,
        )
        for endpoint in self.endpoints:
            if endpoint.transport not in self.transports:
                known = ", ".join(f"{url.backend}+{name}://" for name in self.transports)
                raise ConfigError(f"{url.backend}+{endpoint.transport}:// is unknown: use {known}")

    @abc.abstractmethod
    def connect(self, endpoint: Endpoint) -> Connection:
        """A new connection. It dials on its first request, so this does not block."""

    def identity(self) -> str:
        """What tells this registry's data from another's, for cache files. It holds no secret."""
        options = self.settings.options
        scope = [f"{name}={options[name]}" for name in self.scope_options if name in options]
        return " ".join([self.settings.url.backend, *sorted(map(str, self.endpoints)), *scope])

    def check(self, subject: Target | Record) -> None:
        """Raise `ConfigError` if this registry could never watch or store it."""
        limit = self.settings.max_record_bytes
        if isinstance(subject, Record) and (size := len(encode_record(subject))) > limit:
            raise ConfigError(
                f"the record has {size} bytes, which is over max_record_bytes={limit}"
            )
