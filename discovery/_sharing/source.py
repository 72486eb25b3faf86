"""One watch in a worker: it follows the relay while there is one, and otherwise the registry."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from .._model import (
    AccessDenied,
    Batch,
    Entry,
    Members,
    Prefix,
    Refused,
    Service,
    Snapshot,
    Target,
    Unavailable,
)
from .._threads import now
from .._watch import Changed, Connected, Failed, Proved, Recovered, Source, Store
from ..backend import Backend
from .channel import MAX_WAIT, Channel, explain_failure
from .control import Control
from .protocol import Commit, Problem, ProtocolError, Report, Rows, Subject, Subscribe
from .rows import decode_rows

if TYPE_CHECKING:
    from .link import RelayLink


class SharedSource(Source):
    """Reads the relay's changes on the watch's own thread, so a slow listener delays no other."""

    def __init__(
        self,
        link: "RelayLink",
        backend: Backend,
        target: Target | Members,
        store: Store[Any],
        direct: Source,
    ) -> None:
        self._link = link
        self._direct = direct
        self._settings = backend.settings
        self._store = store
        self._service = target.name if isinstance(target, Service) else ""
        self._decode: Callable[[str, bytes | None, int], Entry] | None = None
        layout = backend.service_layout()
        if isinstance(target, Service) and layout and self._settings.decode:
            # The relay cannot run the application's code, so it sends the records as they are.
            self._decode, target = layout.decoder(target), Prefix(layout.prefix(target))
        self._subject = Subject.of(target)
        self._channel: Channel | None = None

    def follow(self, is_over: Callable[[], bool]) -> float:
        if shortage := self._link.start():
            self._store.apply(Failed(shortage))
        control = self._link.await_control(is_over)
        if is_over():
            return 0.0
        if control is None:
            return self._direct.follow(lambda: is_over() or self._link.control is not None)
        self._direct.step_aside()
        try:
            with Channel() as self._channel:
                if not is_over():
                    self._receive(control, self._channel)
        except Exception as error:
            if not is_over():
                cause = explain_failure(control.end(error))
                self._store.apply(Failed(Unavailable(f"lost the relay at {control.path}: {cause}")))
        return 0.0

    def interrupt(self) -> None:
        self._direct.interrupt()

    def close(self) -> None:
        self._direct.close()
        self._link.wake_waiters()
        if channel := self._channel:
            channel.interrupt()

    def _receive(self, control: Control, channel: Channel) -> None:
        """Subscribe and apply the relay's changes. Return when the watch has to subscribe again."""
        store = self._store
        copy = _Copy(store, control, self._settings.period)
        max_age = 0.0 if store.state.position else now() - copy.proven_before
        request = Subscribe(control.welcome.hub, self._subject, max_age)
        timeout = min(MAX_WAIT, 2 * self._settings.timeout)
        try:
            with control.attached(channel, self._subject, copy.hear):
                copy.begin(channel.open(control.path, request, Report, timeout))
                store.apply(Connected(shared=True))
                channel.set_timeout(None)  # `control` has the deadline, and interrupts this
                while copy.commit(*self._merged_changes(channel)):
                    pass
        finally:
            copy.end()
            store.apply(Connected(shared=False))

    def _merged_changes(self, channel: Channel) -> tuple[Batch, Report]:
        """Read the next change. States that piled up behind a slow listener merge, as on Consul."""
        entries, commit = self._next_change(channel)
        if not (commit.mergeable and channel.has_more()):
            return Batch(commit.revision, entries, commit.complete), commit.report
        merged, complete = {entry.key: entry for entry in entries}, commit.complete
        until = now() + self._settings.period / 4
        while commit.mergeable and now() < until and channel.has_more():
            entries, commit = self._next_change(channel)
            if commit.complete:
                merged, complete = {}, True
            merged.update((entry.key, entry) for entry in entries)
        entries = [each for each in merged.values() if each.value is not None or not complete]
        return Batch(commit.revision, entries, complete), commit.report

    def _next_change(self, channel: Channel) -> tuple[list[Entry], Commit]:
        entries: list[Entry] = []
        while isinstance(message := channel.receive(), Rows):
            entries += self._entries(message)
            if len(entries) > 2 * self._settings.max_entries:  # all removed, and as many added
                raise ProtocolError("it sent a change with over twice max_entries rows")
        if not isinstance(message, Commit):
            raise ProtocolError(f"it sent a {type(message).__name__} instead of a change")
        return entries, message

    def _entries(self, message: Rows) -> Iterable[Entry]:
        entries, decode = decode_rows(self._service, message), self._decode
        return (decode(*entry) for entry in entries) if decode else entries


class _Copy:
    """A worker's copy of one watch. It matches reports with changes, which come by other sockets.

    A freshness proof counts only for the version that it names, so a worker that lags grows stale.
    """

    def __init__(self, store: Store[Any], control: Control, period: float) -> None:
        self.proven_before = store.state.proven_at
        self._store = store
        self._control = control
        self._period = period
        self._lock = threading.Lock()
        self._held: tuple[int, Snapshot[Any] | None] = 0, None  # the relay's version, and ours
        self._report: Report | None = None
        self._failed: tuple[Problem, Failed] | None = None
        self._subscribed_at = math.inf
        self._ended = False

    def begin(self, report: Report) -> None:
        self._subscribed_at = report.at
        self.hear(report)

    def commit(self, batch: Batch, report: Report) -> bool:
        """Apply a change. Return False if a newer snapshot was restored since the subscription."""
        store, proven_at = self._store, self._control.local(report.proven_at)
        newest = max(proven_at, self.proven_before)
        store.apply(Changed(batch, proven_at, batch.complete, newest), self._failure(report))
        if store.state.position is None:
            return False
        self._held = report.version, store.snapshot
        self.hear(report)
        return True

    def hear(self, report: Report | None) -> None:
        with self._lock:
            if self._ended:
                return
            if report and (self._report is None or report.at > self._report.at):
                self._note(report)
            if self._report:
                self._apply(self._report)

    def end(self) -> None:
        with self._lock:
            self._ended = True

    def _note(self, report: Report) -> None:
        before, self._report = self._report or report, report
        if report.endpoint != self._store.state.endpoint:
            self._store.apply(Connected(report.endpoint))
        if report.recoveries != before.recoveries:
            pairs = zip(report.recoveries, before.recoveries, strict=True)
            self._store.apply(Recovered(*(max(0, new - old) for new, old in pairs)))

    def _apply(self, report: Report) -> None:
        store, failure = self._store, self._failure(report)
        position, (version, snapshot) = store.state.position, self._held
        if blockage := store.listeners.blockage(now(), self._period):
            store.apply(Failed(blockage))
        elif position and version == report.version and position.snapshot is snapshot:
            proven_at = self._control.local(report.proven_at)
            store.apply(Proved(proven_at, position, report.revision), failure)
        elif failure:
            store.apply(failure)

    def _failure(self, report: Report) -> Failed | None:
        """Return the report's failure. The object is reused, so a problem is announced once."""
        if report.problem is None:
            return None
        if not (self._failed and self._failed[0] == report.problem):
            self._failed = report.problem, Failed(report.problem.error)
        # The relay retries a denied watch for each new worker. So a denial from before the
        # subscription is ignored, or the worker would give up at once.
        is_retried = report.failed_at < self._subscribed_at and self._store.snapshot is None
        failure = self._failed[1]
        return None if is_retried and isinstance(failure.error, AccessDenied | Refused) else failure
