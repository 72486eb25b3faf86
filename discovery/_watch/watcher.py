"""What an application holds to read a service, a prefix or the members."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from .._model import (
    AccessDenied,
    Change,
    Closed,
    NotReady,
    Refused,
    Snapshot,
    Status,
    Unavailable,
    V,
    Watched,
    WatchRefused,
    check_callable,
    difference,
    explain,
)
from .._threads import Audience, PerProcess, Subscription, closes_aside, deadline_after, now
from .store import Observer, Store
from .watch import JOIN_TIMEOUT, Manager, Watching

W = TypeVar("W")

RETRY_START = 0.05


class Watcher(Generic[V]):
    """A local copy of a part of the registry that is current, or says that it is not.

    Get one from a `Client`. It starts on first use, and every method is safe from any thread.
    Reads never touch the network.
    """

    def __init__(
        self,
        target: Watched,
        manager: Callable[[], Manager],
        on_close: Callable[[], object],
        observers: Sequence[Observer] = (),
    ) -> None:
        self._target = target
        self._manager = manager
        self._observers = observers
        self._on_close = on_close
        self._closed = False
        self._audience = Audience()
        self._watch: PerProcess[Watching] = PerProcess(
            lambda parent: manager().create(target, observers, parent)
        )

    @property
    def started(self) -> bool:
        """Whether it has been started in this process. Asking does not start it."""
        return self._watch.get().started_at is not None

    @property
    def status(self) -> Status:
        return self._started().store.status()

    def wait_ready(self, timeout: float | None = 5.0) -> None:
        """Wait until the watcher has its first snapshot, or raise `NotReady` after `timeout`.

        `AccessDenied` and `WatchRefused` are raised at once, since waiting would not help.
        """
        deadline = deadline_after(timeout)
        self._await_snapshot(self._started_by(deadline), deadline)

    def snapshot(self, max_age: float | None = None) -> Snapshot[V]:
        """Return the last known state. Raise `StaleSnapshot` if it is over `max_age` seconds old.

        Before the first sync this waits, but only until `ready_timeout` after the watch started.
        From then on it raises `NotReady` at once, so an outage cannot pile up request threads.
        """
        watch = self._started()
        store = watch.store
        if store.snapshot is None or store.closed:
            patience = self._manager().settings.ready_timeout
            self._await_snapshot(watch, (watch.started_at or 0.0) + patience)
        if max_age is not None:
            store.require_age(max_age)
        assert store.snapshot is not None
        return store.snapshot

    def subscribe(self, listener: Callable[[Change[V]], object]) -> Subscription:
        """Call `listener` with each change, in order. The first change lists everything as added.

        The watch waits while a listener runs, so use `changes()` for slow work.
        """
        check_callable(listener, "a listener")
        token = object()
        self._open_store().listeners.add(token, listener)
        return self._subscribed(lambda: self._watch.get().store.listeners.remove(token))

    def subscribe_state(self, listener: Callable[[Status], object]) -> Subscription:
        """Call `listener` with the status now, and whenever its state changes."""
        check_callable(listener, "a listener")
        token = object()
        self._open_store().notifier.add(token, listener)
        return self._subscribed(lambda: self._watch.get().store.notifier.remove(token))

    def changes(self) -> Iterator[Change[V]]:
        """Yield changes on the caller's thread until the watcher is closed.

        The first change lists everything as added. Changes that happen while the caller is busy are
        merged into one.
        """
        seen: Snapshot[V] | None = None
        while (snapshot := self._next_snapshot(seen)) is not None:
            if change := difference(seen, snapshot):
                yield change
            seen = snapshot

    @closes_aside
    def close(self) -> None:
        """Stop watching, for everyone who holds this watcher. A listener may safely call this."""
        watch = self._watch.get()
        if not self._closed:
            self._closed = True
            self._audience.dismiss()
            self._on_close()
        if not watch.store.closed:
            self._manager().stop(watch)
            watch.join(now() + JOIN_TIMEOUT)

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._watch.get().store.status().state
        return f"<{type(self).__name__} of {self._target}, {state.value}>"

    def _move(self, start: bool) -> None:
        left = self._watch.get()
        for observer in self._observers:
            observer.moved(self._manager().settings)
        old, new = left.store, self._watch.renew().store
        new.listeners.inherit(old.listeners)
        new.notifier.inherit(old.notifier)
        old.notifier.clear()  # so that its listeners are not told CLOSED
        left.close()
        if start and (new.listeners.subscribers or new.notifier.copy_listeners()):
            self._started()

    def _started(self) -> Watching:
        watch = self._watch.get()
        if watch.started_at is None:
            if self._closed:
                watch.close()
            else:
                self._manager().start(watch)
        return watch

    def _started_by(self, deadline: float) -> Watching:
        """Start the watch, retrying until `deadline` while the process cannot start any thread."""
        watch = self._started()
        while watch.started_at is None and not watch.store.closed and now() < deadline:
            watch.store.wait_for(lambda: False, min(deadline, now() + RETRY_START))
            self._started()
        return watch

    def _subscribed(self, cancel: Callable[[], object]) -> Subscription:
        """Start the watch and return a subscription. Raise `Unavailable` if no thread can start."""
        watch = self._started()
        if watch.started_at is None and not watch.store.closed:
            cancel()
            raise Unavailable(f"cannot watch {self._target}: {watch.store.state.error}")
        return self._audience.subscribe(cancel, self._started)

    def _open_store(self) -> Store[V]:
        store = self._watch.get().store
        if self._closed or store.closed:
            raise Closed(f"the watcher of {self._target} is closed: get a new one from a client")
        return store

    def _next_snapshot(self, seen: Snapshot[V] | None) -> Snapshot[V] | None:
        """Wait for a snapshot other than `seen`. Return None once the watcher is closed."""
        store = self._started_by(math.inf).store
        store.wait_for(lambda: store.snapshot is not seen)
        return None if store.closed else store.snapshot

    def _await_snapshot(self, watch: Watching, deadline: float) -> None:
        store = watch.store
        # A watch that is made of others is hopeless a moment before its own store has the error.
        store.wait_for(
            lambda: store.snapshot is not None or (store.state.error and watch.is_hopeless),
            deadline,
        )
        error = store.state.error
        self._open_store()  # raises `Closed` if it was closed meanwhile
        if store.snapshot is None:
            if isinstance(error, AccessDenied):
                raise AccessDenied(f"cannot watch {self._target}: {error}") from error
            kind = WatchRefused if isinstance(error, Refused) else NotReady
            raise kind(f"{self._target} is not known yet: {explain(error)}") from error


def move_watcher(watcher: Watcher[Any], *, start: bool) -> None:
    """Move the watcher to its client's new registry. `start` restarts it if it has listeners."""
    watcher._move(start)  # noqa: SLF001


def store_of(watcher: Watcher[Any]) -> Any:
    """Return the watcher's store in this process."""
    return watcher._watch.get().store  # noqa: SLF001
