"""Every error that the library raises."""

from .text import printable


class DiscoveryError(Exception):
    """The base of all errors. Each message says what happened, where, and what to try."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a server, a record or a check


class ConfigError(DiscoveryError, ValueError):
    """A URL, option, name or value cannot be used. Nothing was sent."""


class NotReady(DiscoveryError):
    """The first sync has not happened yet. `__cause__` is what prevents it, if known."""


class StaleSnapshot(DiscoveryError):
    """The snapshot is older than the caller's `max_age`."""


class NoInstances(DiscoveryError):
    """The service has no instance that can be selected."""


class Closed(DiscoveryError):
    """The client, watcher or registration was closed."""


class AccessDenied(DiscoveryError):
    """The registry rejected the credentials, or they lack a right."""


class Refused(DiscoveryError):
    """The registry works but will not do this: it is out of space, or a limit is exceeded."""


class WatchRefused(NotReady, Refused):
    """The first sync was refused, such as for being over a limit, so waiting would not help."""


class LockError(DiscoveryError, RuntimeError):
    """A lock was released without being held, or acquired again by the thread that holds it."""


class LockLost(LockError):
    """The lock was lost during a `with` block or before a write, so another may have held it."""


class Unavailable(DiscoveryError):
    """The endpoint gave no usable answer in time. Another one may."""


class Overloaded(Unavailable):
    """The endpoint asked for fewer requests. A watch waits out its whole backoff.

    `retry_after` is the seconds that the endpoint has named, which then take the backoff's place.
    """

    def __init__(self, *args: object, retry_after: float | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class OutcomeUnknown(DiscoveryError):
    """A write's reply was lost, and nothing says whether it was applied. Do not just repeat it."""


class HistoryGone(DiscoveryError):
    """The registry cannot continue from what a watch holds, so the watch must read anew."""


class Diverged(HistoryGone):
    """A watch's copy differs from the registry, although the server reported no error."""


class SessionExpired(DiscoveryError):
    """The registry no longer knows the session."""


def client_closed() -> Closed:
    return Closed("the client is closed: make a new one")


def explain(error: BaseException | None) -> str:
    """The reason to give for a wait that timed out: the last error, if there was one."""
    return str(error) if error else "the registry has not answered yet"


def overdue(what: str, age: float) -> Unavailable:
    """Why something is STALE although no request has failed."""
    return Unavailable(
        f"no {what} has been completed for {age:.1f} s, though none has failed. The registry or"
        " the link to it is slow, or this process was paused or is short of CPU."
    )


def within(registry: str, error: DiscoveryError) -> DiscoveryError:
    """The same kind of error, which says in which of several registries it arose."""
    named = type(error)(f"{registry}: {error}")
    named.__cause__ = error
    return named


def as_discovery_error(error: Exception) -> DiscoveryError:
    """Wrap an unexpected exception as `Unavailable`, so that a background thread retries."""
    if isinstance(error, DiscoveryError):
        return error
    wrapped = Unavailable(f"unexpected {type(error).__name__}: {error}. Please report this.")
    wrapped.__cause__ = error
    return wrapped
