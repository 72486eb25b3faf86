"""What an application holds to read a service, a prefix or the members."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ._arguments import check_callable, deadline_after, seconds
from ._clock import now
from ._errors import AccessDenied, Closed, NotReady, StaleSnapshot, explain
from ._process import PerProcess
from ._runtime import JOIN, Runtime
from ._snapshot import Change, Snapshot, V, difference
from ._status import Status
from ._subscription import Subscription
from ._target import Members, Target
from ._watch import Watch

W = TypeVar("W")

EXPIRY_LAG = 1.0  # a registry that has thawed may answer before it lets records expire


class Watcher(Generic[V]):
    """A local copy of a part of the registry that is current, or says that it is not.

    Get one from a `Client`. It starts on first use, and every method is safe from any thread.
    Reads never touch the network.
    """

    _of_service = False

    def __init__(
        self, target: Target | Members, runtime: PerProcess[Runtime], on_close: Callable[[], object]
    ) -> None:
        self._target = target
        self._settings = runtime.get().settings
        self._on_close = on_close
        self._closed = False
        self._watch: PerProcess[Watch[V]] = PerProcess(
            lambda inherited: Watch(target, runtime.get(), inherited)
        )

    @property
    def status(self) -> Status:
        return self._started().replica.status()

    def wait_ready(self, timeout: float | None = 5.0) -> None:
        """Wait for the first sync. Raise `NotReady` with its cause, or `AccessDenied` at once."""
        deadline = deadline_after(timeout)
        self._await_snapshot(self._started(), deadline)

    def snapshot(self, max_age: float | None = None) -> Snapshot[V]:
        """The last known state. Raise `StaleSnapshot` if it is older than `max_age` seconds.

        Before the first sync this waits, but only until `ready_timeout` after the watch started.
        From then on it raises `NotReady` at once, so an outage cannot pile up request threads.
        """
        watch = self._started()
        replica = watch.replica
        if replica.snapshot is None or replica.closed:
            self._await_snapshot(watch, (watch.started_at or 0.0) + self._settings.ready_timeout)
        if max_age is not None and (age := replica.status().age) > seconds("max_age", max_age):
            raise StaleSnapshot(
                f"{self._target} was last known to be current {age:.1f} s ago, which is more"
                f" than max_age={max_age}: {replica.error or 'the next proof is not in yet'}"
            ) from replica.error
        assert replica.snapshot is not None
        return replica.snapshot

    def subscribe(self, listener: Callable[[Change[V]], object]) -> Subscription:
        """Call `listener` with each change, in order. The first one has everything as added.

        Listeners hold up the watch, so use `changes()` for slow work.
        """
        check_callable(listener, "a listener")
        token = object()
        self._open().listeners.add(token, listener)
        self._started()
        return Subscription(lambda: self._watch.get().listeners.remove(token))

    def subscribe_state(self, listener: Callable[[Status], object]) -> Subscription:
        """Call `listener` with the status now, and whenever its state changes."""
        check_callable(listener, "a listener")
        token = object()
        self._open().announcer.add(token, listener)
        self._started()
        return Subscription(lambda: self._watch.get().announcer.remove(token))

    def changes(self) -> Iterator[Change[V]]:
        """Yield changes on the caller's thread until the watcher is closed.

        The first has everything. Whatever happens while the caller is busy arrives as one.
        """
        seen: Snapshot[V] | None = None
        while True:
            replica = self._started().replica
            with replica.changed:
                while not replica.closed and replica.snapshot is seen:
                    replica.changed.wait()
                snapshot = replica.snapshot
            if replica.closed or snapshot is None:
                return
            if change := difference(seen, snapshot):
                yield change
            seen = snapshot

    def close(self) -> None:
        """Stop watching, for everyone who holds this watcher. Safe from its own listeners."""
        self._stop().loop.thread.join(now() + JOIN)

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._watch.get().replica.status().state
        return f"<{type(self).__name__} of {self._target}, {state.value}>"

    def _instead_of_empty(self) -> Snapshot[V]:
        """What to use if the snapshot is empty only because an outage made every record expire.

        That is the snapshot from before. A watch that has just started has none, and cannot
        tell, so for one heartbeat it waits for the records to return.
        """
        watch = self._watch.get()
        replica, settings = watch.replica, self._settings
        if before := replica.before_outage():
            return before
        patience = min(settings.ready_timeout, settings.period + EXPIRY_LAG)
        synced_at = replica.first_sync_at if replica.position else watch.started_at or 0.0
        deadline = synced_at + patience
        with replica.changed:
            replica.changed.wait_for(lambda: replica.snapshot or replica.closed, deadline - now())
        return self.snapshot()

    def _stop(self) -> Watch[V]:
        watch = self._watch.get()
        if not self._closed:
            self._closed = True
            self._on_close()
        watch.close()
        return watch

    def _started(self) -> Watch[V]:
        watch = self._watch.get()
        if watch.started_at is None:
            if self._closed:
                watch.close()
            else:
                watch.start()
        return watch

    def _open(self) -> Watch[V]:
        if self._closed:
            raise Closed(f"the watcher of {self._target} is closed: get a new one from a client")
        return self._watch.get()

    def _await_snapshot(self, watch: Watch[V], deadline: float) -> None:
        replica = watch.replica
        with replica.changed:
            while replica.snapshot is None and not replica.closed:
                error, remaining = replica.error, deadline - now()
                if isinstance(error, AccessDenied):
                    raise AccessDenied(f"cannot watch {self._target}: {error}") from error
                if remaining <= 0:
                    raise NotReady(f"{self._target} is not known yet: {explain(error)}") from error
                replica.changed.wait(min(remaining, 3600))
        self._open()
