"""A `memory://` registry that a test can change and break from outside."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from discovery import Client, ConfigError, Instance, NotReady, State, Watcher
from discovery.backend import Members, Record, encode_record
from discovery.toolkit import Harness, open_clients, split_address

TIMEOUT = 10.0


class MemoryRegistry:
    """A registry in memory for tests, with methods that change its contents and simulate faults.

    A method returns once every running watcher of this registry has caught up with the change, or
    raises `NotReady` after 10 s. So tests need no sleep, whatever the `ttl` and whoever made the
    client.
    """

    __module__ = "discovery.testing"

    def __init__(self, url: str | None = None) -> None:
        self.url = url or f"memory://{uuid.uuid4().hex}"
        if not self.url.strip().lower().startswith("memory://"):
            raise ConfigError("a MemoryRegistry needs a memory:// URL")
        with Client(self.url) as client:
            backend: Any = client.backend
        self._store, self._layout = backend.store, backend.layout
        self._clients: list[Client] = []

    def client(self, **options: Any) -> Client:
        """Return a new `Client` of this registry, which is closed when the registry is."""
        self._clients.append(Client(self.url, **options))
        return self._clients[-1]

    def add(self, name: str, address: str, **fields: Any) -> Instance:
        """Add and return an instance of the service `name` at `host:port`, with these `fields`."""
        instance = Instance(name, *split_address(address), **fields)
        self.put(self._layout.path((name, instance.id)), encode_record(Record(instance, 0)))
        return instance

    def remove(self, instance: Instance) -> None:
        self.delete(self._layout.path((instance.name, instance.id)))

    def put(self, key: str, value: bytes | str) -> None:
        self._store.commit({key: value.encode() if isinstance(value, str) else value})
        self.settle()

    def delete(self, key: str) -> None:
        self._store.commit({key: None})
        self.settle()

    def settle(self) -> None:
        """Wait until every running watcher has caught up. Use it after a client's write."""
        if self._store.available:
            self._wait(self._has_caught_up)

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Simulate, inside a `with` block, an outage that has already lasted longer than `ttl`.

        Watchers and sessions are STALE, and locks are lost. Changes that the test makes inside the
        block reach the watchers when it ends.
        """
        self._store.stop()
        try:
            self._wait(_has_noticed_the_outage)
            for client in self._all_clients():
                Harness(client).backdate(client.backend.settings.ttl)
            yield
        finally:
            self._store.start()
            self.settle()

    def compact(self) -> None:
        """Drop the connections and the history, so that every watcher has to resync."""
        with self._store.changed:
            # Two more revisions, so that even a watcher that is up to date is behind.
            self._store.commit({"\0compaction": b""})
            self._store.commit({"\0compaction": None})
            self._store.compact()
            self._store.drop_streams()
        self.settle()

    def expire_sessions(self) -> None:
        """Drop every session with its records. Return when their clients have recovered."""
        old = {client: client.session.status.id for client in self._running_clients()}

        def has_recovered(client: Client) -> bool:
            renewed = client.session.status.id not in (None, old.get(client))
            return renewed and Harness(client).all_listed()

        self._store.expire_sessions()
        if self._store.available:
            self._wait(has_recovered)
            self._await_locks()
        self.settle()

    def revoke_lock(self, name: str) -> None:
        """Take a lock or an election from its holder, and wait until the holder has noticed."""
        if not (contenders := self._store.contenders(name)):
            raise ConfigError(f"nobody holds the lock {name!r}")
        self._store.close_session(min(contenders, key=lambda each: each.token).session)
        self._await_locks()

    def close(self) -> None:
        """Close the clients that `client()` made, and empty the registry."""
        for client in self._clients:
            client.close()
        self._store.commit(dict.fromkeys(self._store.rows))
        self._store.start()

    def __enter__(self) -> "MemoryRegistry":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _all_clients(self) -> list[Client]:
        return [c for c in open_clients() if getattr(c.backend, "store", None) is self._store]

    def _running_clients(self) -> list[Client]:
        return [client for client in self._all_clients() if client.session.started]

    def _await_locks(self) -> None:
        self._wait(lambda client: Harness(client).knows_its_locks(), self._all_clients)

    def _has_caught_up(self, client: Client) -> bool:
        past_compaction = all(
            watcher.status.sources[0].revision >= self._store.compacted
            for target, watcher in client.watchers.items()
            if watcher.started and not isinstance(target, Members)
        )
        live = client.session.status.state is State.LIVE
        return past_compaction and live and Harness(client).caught_up()

    def _wait(
        self, condition: Callable[[Client], bool], among: Callable[[], list[Client]] | None = None
    ) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not all(map(condition, clients := (among or self._running_clients)())):
            if time.monotonic() > deadline:
                raise NotReady(
                    "the clients of the memory registry have not caught up: does a listener block?"
                )
            for client in clients:
                Harness(client).hurry()
            time.sleep(0.005)


def _has_noticed_the_outage(client: Client) -> bool:
    running: list[Watcher[Any]] = [each for each in client.watchers.values() if each.started]
    return bool(client.session.status.last_error) and all(w.status.last_error for w in running)
