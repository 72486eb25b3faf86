"""Asking a host's relays how they are doing, without starting any."""

import os
from pathlib import Path

import attrs

from .._config import parse_share
from .._model import (
    AccessDenied,
    ConfigError,
    DiscoveryError,
    Members,
    State,
    Status,
    Target,
    Unavailable,
    overdue,
    state_of,
)
from .._sharing import (
    Channel,
    Description,
    FeedDescription,
    Inspect,
    RelayAddress,
    check_private,
    directory,
    explain_failure,
    to_text,
)
from .._threads import now
from ..backend import Backend

TIMEOUT = 1.0


@attrs.frozen(kw_only=True)
class SharedWatch:
    """One watch that a relay runs for its workers. Only clients with the same `ttl` share it."""

    target: Target | Members
    ttl: float
    workers: int
    status: Status


@attrs.frozen(kw_only=True)
class RelayStatus:
    """The status of one relay, as it describes itself.

    If the relay does not answer, only `socket`, `error` and possibly `pid` are set.
    """

    socket: Path
    error: DiscoveryError | None = None
    pid: int | None = None
    registry: str | None = None
    log: Path | None = None
    """The relay's log file. None for a relay in the foreground, which logs to standard error."""
    workers: tuple[int, ...] = ()
    """The process ids of the connected workers."""
    watches: tuple[SharedWatch, ...] = ()


def status(backend: Backend) -> RelayStatus | None:
    """Return the status of the relay that serves this `client.backend`, or None if none does."""
    try:
        address = RelayAddress.of(backend) if backend.settings.share else None
        return _inspect(address.socket()) if address else None
    except OSError:  # no relay can be in such a directory
        return None


def statuses(share: bool | str | os.PathLike[str] = True) -> list[RelayStatus]:
    """Return the status of each of this user's relays, in the default directory or in `share`."""
    folder = directory(parse_share("share", share))
    try:
        check_private(folder)
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".sock")
    except FileNotFoundError:
        return []
    except PermissionError as error:
        raise AccessDenied(f"{error}. Run this as the user that the workers run as.") from None
    except OSError as error:
        raise ConfigError(f"cannot look for relays: {error}") from None
    return [found for path in paths if (found := _inspect(path))]


def _inspect(path: Path) -> RelayStatus | None:
    asked, channel = now(), Channel()
    try:
        with channel:
            reply = channel.open(path, Inspect(), Description, TIMEOUT)
    except (FileNotFoundError, ConnectionRefusedError):
        return None
    except OSError as error:
        return RelayStatus(
            socket=path, error=Unavailable(explain_failure(error)), pid=channel.peer_pid
        )
    moment = reply.at + now() - asked  # on the relay's clock, it is now at most this
    return RelayStatus(
        socket=path,
        pid=reply.pid,
        registry=to_text(reply.registry),
        log=Path(to_text(reply.log)) if reply.log else None,
        workers=tuple(reply.workers),
        watches=tuple(_watch(feed, moment) for feed in reply.feeds),
    )


def _watch(feed: FeedDescription, moment: float) -> SharedWatch:
    report = feed.report
    age = moment - report.proven_at
    state = state_of(age, feed.ttl, known=feed.entries is not None, closed=False)
    late = overdue("freshness proof", age) if state is State.STALE else None
    resumes, resyncs, repairs = report.recoveries
    status = Status(
        state=state,
        age=age,
        last_error=report.problem.error if report.problem else late,
        endpoint=report.endpoint,
        revision=report.revision,
        entries=feed.entries or 0,
        skipped=feed.skipped,
        resumes=resumes,
        resyncs=resyncs,
        repairs=repairs,
        shared=True,
    )
    return SharedWatch(
        target=report.subject.target, ttl=feed.ttl, workers=feed.workers, status=status
    )
