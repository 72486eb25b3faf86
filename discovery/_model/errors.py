"""Every error that the library raises."""

from .text import printable


class DiscoveryError(Exception):
    """The base of all errors. Each message says what happened, where, and what to try."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a server, a record or a check


class ConfigError(DiscoveryError, ValueError):
    """A URL, option, name or value cannot be used. Nothing was sent."""


class NotReady(DiscoveryError):
    """A watcher has no data from the registry yet. `__cause__` is the reason, if it is known."""


class StaleSnapshot(DiscoveryError):
    """The snapshot is older than the caller's `max_age`."""


class NoInstances(DiscoveryError):
    """The service has no instance that can be selected."""


class Closed(DiscoveryError):
    """The client, watcher or registration was closed."""


class AccessDenied(DiscoveryError):
    """The registry rejected the credentials, or they lack a right."""


class Refused(DiscoveryError):
    """The registry is up but refuses the request, as when it is out of space or over a limit."""


class WatchRefused(NotReady, Refused):
    """A watcher's first read was refused, as for being over a limit, so waiting would not help."""


class LockError(DiscoveryError, RuntimeError):
    """A lock was released without being held, or acquired again by the thread that holds it."""


class LockLost(LockError):
    """The lock was lost during a `with` block or before a write. Someone else may have held it."""


class Unavailable(DiscoveryError):
    """The endpoint gave no usable answer in time. Another endpoint may still answer."""


class Overloaded(Unavailable):
    """The endpoint asked for fewer requests, so a watch waits its whole backoff before it retries.

    If the endpoint said how many seconds to wait, that is `retry_after`, and replaces the backoff.
    """

    def __init__(self, *args: object, retry_after: float | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class OutcomeUnknown(DiscoveryError):
    """A write's reply was lost, so it may or may not have been applied. Check before you retry."""


class HistoryGone(DiscoveryError):
    """The registry cannot resume a watch from its revision, so the watch must read it all again."""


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
    """Make the error that explains why something is STALE although no request has failed."""
    return Unavailable(
        f"no {what} has been completed for {age:.1f} s, though none has failed. The registry or"
        " the link to it is slow, or this process was paused or is short of CPU."
    )


def within(registry: str, error: DiscoveryError) -> DiscoveryError:
    """Make an error of the same type whose message names the registry that it came from."""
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
