"""A `memory://` registry as its operator sees it."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from .._address import split_address
from .._client import Client, all_clients
from .._clock import now
from .._errors import ConfigError, NotReady
from .._instance import Instance
from .._loader import load_backend
from .._records import Record, encode_record
from .._runtime import Runtime
from .._status import State
from .._target import Members
from .._watch import Watch
from .._watcher import Watcher

PATIENCE = 10.0


class MemoryRegistry:
    """Each method returns when every running watcher of this registry has caught up with it.

    So a test needs no sleep, whatever the `ttl`, and whoever made the client.
    """

    def __init__(self, url: str | None = None) -> None:
        self.url = url or f"memory://{uuid.uuid4().hex}"
        if not self.url.strip().lower().startswith("memory://"):
            raise ConfigError("a MemoryRegistry needs a memory:// URL")
        backend: Any = load_backend(self.url, {})
        self._store, self._layout = backend.store, backend.layout
        self._clients: list[Client] = []

    def client(self, **options: Any) -> Client:
        """A client that is closed with this registry."""
        self._clients.append(Client(self.url, **options))
        return self._clients[-1]

    def add(self, name: str, address: str, **fields: Any) -> Instance:
        """List `host:port` under a service. `fields` are those of `Instance`."""
        instance = Instance(name, *split_address(address), **fields)
        self.put(self._layout.path((name, instance.id)), encode_record(Record(instance, 0)))
        return instance

    def remove(self, instance: Instance) -> None:
        self.delete(self._layout.path((instance.name, instance.id)))

    def put(self, key: str, value: bytes | str) -> None:
        self._store.commit({key: value.encode() if isinstance(value, str) else value})
        self._settle()

    def delete(self, key: str) -> None:
        self._store.commit({key: None})
        self._settle()

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Inside the block, the registry has been down for longer than `ttl`.

        Watchers and sessions are STALE. What the test writes meanwhile arrives afterwards.
        """
        self._store.stop()
        try:
            self._age()
            yield
        finally:
            self._store.start()
            self._settle()

    def compact(self) -> None:
        """Drop the connections and the history, so that every watcher has to resync."""
        with self._store.changed:
            self._store.commit({"\0compaction": b""})
            self._store.commit({"\0compaction": None})
            self._store.compact()
            self._store.outages += 1
        self._settle()

    def expire_sessions(self) -> None:
        """Drop every session with its records. Return when their clients have recovered."""
        old = {runtime: runtime.heartbeat.session for runtime in self._runtimes()}
        self._store.expire_sessions()
        if self._store.available:
            self._wait(lambda: all(self._has_recovered(*pair) for pair in old.items()))
        self._settle()

    def close(self) -> None:
        """Close the clients that `client` made, and empty the registry."""
        for client in self._clients:
            client.close()
        self._store.commit(dict.fromkeys(self._store.rows))
        self._store.start()

    def __enter__(self) -> "MemoryRegistry":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _users(self) -> list[Client]:
        return [c for c in all_clients() if getattr(c._backend, "store", None) is self._store]

    def _runtimes(self) -> list[Runtime]:
        runtimes = (client._runtime.get() for client in self._users())
        return [runtime for runtime in runtimes if runtime.heartbeat.thread.started]

    def _watches(self) -> Iterator[tuple[Client, Watcher[Any], Watch[Any]]]:
        for client in self._users():
            for watcher in client._all_watchers():
                if (watch := watcher._watch.get()).started_at is not None:
                    yield client, watcher, watch

    def _age(self) -> None:
        self._wait(
            lambda: (
                all(watch.replica.error for _, _, watch in self._watches())
                and all(runtime.heartbeat.error for runtime in self._runtimes())
            )
        )
        for client, _, watch in self._watches():
            watch.replica.proven_at -= client._backend.settings.ttl
            watch.announcer.look()
        for runtime in self._runtimes():
            runtime.heartbeat.answered_at -= runtime.settings.ttl
            runtime.heartbeat.announcer.look()

    def _settle(self) -> None:
        if self._store.available:
            self._wait(
                lambda: (
                    all(self._is_current(*each) for each in self._watches())
                    and all(r.heartbeat.status().state is State.LIVE for r in self._runtimes())
                )
            )

    def _is_current(self, client: Client, watcher: Watcher[Any], watch: Watch[Any]) -> bool:
        position, target = watch.replica.position, watcher._target
        if position is None or watcher.status.state is not State.LIVE:
            return False
        if isinstance(target, Members):
            return True
        with client._runtime.get().endpoints.use() as link:
            current = link.connection.confirm(target, position) is not None
        return (
            current
            and position.revision >= self._store.compacted
            and watch.listeners.idle(position.snapshot)
        )

    def _has_recovered(self, runtime: Runtime, old_session: str | None) -> bool:
        session = runtime.heartbeat.session
        layout: Any = getattr(runtime.backend, "layout", None)
        return session not in (None, old_session) and all(
            layout.path(claim.key) in self._store.rows
            for claim in list(runtime.desk.ledger.claims.values())
            if claim.wanted
        )

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = now() + PATIENCE
        while not condition():
            if now() > deadline:
                raise NotReady(
                    "the clients of the memory registry have not caught up: does a listener block?"
                )
            for runtime in self._runtimes():
                runtime.heartbeat.thread.wake()  # which in turn wakes the watches
                runtime.prover.hurry()
            time.sleep(0.005)
