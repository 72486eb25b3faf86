"""How far a watcher, the session or a registration can be trusted right now."""

import enum

import attrs

from .errors import DiscoveryError
from .pickling import Pickled


class State(enum.Enum):
    STARTING = "starting"
    """Nothing is known yet."""
    LIVE = "live"
    """The registry confirmed the snapshot or the session less than `ttl` seconds ago."""
    STALE = "stale"
    """The last confirmation is older than `ttl`."""
    CLOSED = "closed"


def state_of(age: float, ttl: float, *, known: bool, closed: bool) -> State:
    if closed:
        return State.CLOSED
    if not known:
        return State.STARTING
    return State.LIVE if age < ttl else State.STALE


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Status(Pickled):
    """A watcher's condition at the moment it was asked."""

    state: State
    age: float
    """Seconds since the snapshot was last known to be current; infinite before the first sync."""
    last_error: DiscoveryError | None
    """What went wrong since the snapshot was last proven current. Never None when STALE."""
    endpoint: str | None
    """The server that the watch uses, or tried last."""
    revision: int
    """The revision from which the watch would resume."""
    entries: int
    skipped: int
    """Malformed records that are in the registry now, and left out of the snapshot."""
    resumes: int
    """Reconnects that continued where the watch had been."""
    resyncs: int
    """Times that the watch had to start over from a full read."""
    repairs: int
    """How many of the resyncs were forced by a freshness proof or an audit, not by the server."""
    shared: bool = False
    """Whether the watch goes through the host's relay right now."""
    _sources: tuple["Status", ...] = attrs.field(default=(), repr=False)

    @property
    def sources(self) -> tuple["Status", ...]:
        """The status for each of the client's registries, in order."""
        return self._sources or (self,)


@attrs.frozen(kw_only=True)
class SessionStatus:
    """Whether the registry, with a quorum, answers this client."""

    state: State
    age: float
    """Seconds since the last heartbeat that was answered; infinite before the first."""
    last_error: DiscoveryError | None
    """Why the last heartbeat failed, or why the registry grants no session."""
    id: str | None
    """The id of the etcd lease or Consul session. None if the registry has not granted one."""
    expirations: int
    """Sessions that the registry dropped, and that were replaced."""


class RegistrationState(enum.Enum):
    PENDING = "pending"
    """The instance is not known to be visible as declared. `last_error` has any failure."""
    VISIBLE = "visible"
    """A quorum confirmed less than `ttl` seconds ago that other clients can see the instance."""
    UNHEALTHY = "unhealthy"
    """The instance is kept from other clients, because its check fails."""
    SUPERSEDED = "superseded"
    """A newer process has registered the same id. If it goes away, this process takes over."""
    CLOSED = "closed"


@attrs.frozen(kw_only=True)
class RegistrationStatus:
    state: RegistrationState
    last_error: DiscoveryError | None
    """What keeps the instance from being visible: an error from the registry or from its check."""
