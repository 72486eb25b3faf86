"""A kind of registry: its settings, its endpoints and what it can do."""

import abc
import contextlib
from collections.abc import Collection
from typing import ClassVar

from .._config import Endpoint, Settings, parse_endpoints
from .._formats import Layout, Record, encode_record
from .._model import ConfigError, DiscoveryError, Prefix, Target
from .._threads import MAX_DELAY
from ._capabilities import Capability
from ._connection import Connection

# For each capability: the method that shows a backend has it, and the error's words if it does not.
_CLAIMS = {
    Capability.KEYS: ("put", "has only services, and no keys to watch or write"),
    Capability.SESSIONS: ("open_session", "has no sessions"),
    Capability.REGISTRATION: ("publish", "cannot register instances"),
    Capability.MEMBERS: ("members", "cannot list its members"),
    Capability.LOCKS: ("contend", "has no locks"),
    Capability.TRANSACTIONS: ("commit", "cannot write keys in one step or on a condition"),
}


class Backend(abc.ABC):
    """The base class for a kind of registry. It checks the settings and makes connections.

    Name a subclass's entry point, in the group `discovery.backends`, after its URL scheme.
    """

    default_port: ClassVar[int] = 0
    transports: ClassVar[Collection[str]] = ("http",)
    """The transports that may follow the `+` in the URL's scheme, as in `etcd+https://`."""
    options: ClassVar[Collection[str]] = ()
    """The names of this backend's own options, in addition to those that every backend takes."""
    scope_options: ClassVar[Collection[str]] = ()
    """The names in `options` that decide which data the client sees, such as a namespace."""
    takes_login: ClassVar[bool] = False
    """Whether the URL may have `user:password@`."""
    max_backoff: ClassVar[float] = MAX_DELAY
    """The most seconds between a watch's retries. Lower it only if a retry costs nothing."""
    variables: Collection[str] = ()
    """The environment variables that this backend has taken credentials or other options from."""
    _capabilities: frozenset[Capability] | None = None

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
        """Return a new connection. This must not block, so dial on the first request."""

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What this backend can do. By default, it depends on the methods its connection overrides.

        Finding that out takes one `connect`. If that is costly, set this as a class attribute.
        """
        if self._capabilities is None:  # no cached_property: a fork could catch its lock
            try:
                with contextlib.closing(self.connect(self.endpoints[0])) as connection:
                    kind = type(connection)
            except (DiscoveryError, OSError):
                return frozenset(Capability)  # unknown, so a missing method has to report itself
            self._capabilities = frozenset(
                capability
                for capability, (method, _) in _CLAIMS.items()
                if getattr(kind, method, None) is not getattr(Connection, method)
            )
        return self._capabilities

    def require(self, capability: Capability) -> None:
        """Raise `ConfigError` if this backend lacks the capability."""
        if capability not in self.capabilities:
            raise ConfigError(
                f"{self.settings.url.backend}:// {_CLAIMS[capability][1]}: its backend lacks the"
                f" capability {capability.value!r}. etcd://, consul:// and memory:// have it."
            )

    def identity(self) -> str:
        """Return a name for this registry's data, as used for cache files. It holds no secret."""
        options = self.settings.options
        scope = [f"{name}={options[name]}" for name in self.scope_options if name in options]
        return " ".join([self.settings.url.backend, *sorted(map(str, self.endpoints)), *scope])

    def fingerprint(self) -> str | None:
        """Return a string of everything that decides what this client may see, secrets included.

        With `share=`, clients with the same fingerprint share a relay. The default, None, means
        that this backend cannot use a relay, so its watches always go directly to the registry.
        """
        return None

    def credential_files(self) -> Collection[str]:
        """Return the paths that `fingerprint` names. A relay must read the same contents there."""
        return ()

    def service_layout(self) -> Layout | None:
        """Return how services are stored as keys, if they are. `share=` needs it for `decode=`."""
        return None

    def lock_name(self, name: str) -> str:
        """Return a lock's name as the registry's own tools read it, or raise `ConfigError`."""
        self.check(Prefix(f"{name}/"))
        if layout := self.service_layout():
            layout.check_lock(name)
        return name

    def check(self, subject: Target | Record) -> None:
        """Raise `ConfigError` if this registry could never watch the target or store the record."""
        if isinstance(subject, Prefix):
            self.require(Capability.KEYS)
        elif isinstance(subject, Record):
            self.require(Capability.REGISTRATION)
            key = "".join(subject.key).encode(errors="replace")
            size, limit = len(key + encode_record(subject)), self.settings.max_record_bytes
            if size > limit:
                raise ConfigError(
                    f"the record has {size} bytes with its name and id, which is over"
                    f" max_record_bytes={limit}"
                )
