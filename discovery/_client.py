"""The entry point."""

import atexit
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._arguments import seconds
from ._check import Check
from ._desk import Desk
from ._errors import Closed, ConfigError, Unavailable
from ._instance import Instance, check_name
from ._loader import load_backend
from ._member import Member
from ._process import PerProcess
from ._registrar import Registrar
from ._registration import Registration
from ._runtime import Runtime
from ._service import ServiceWatcher
from ._session import Session
from ._target import Members
from ._watcher import Watcher
from .backend import Connection, Prefix, Record, Service, Target

W = TypeVar("W", bound=Watcher[Any])

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


def all_clients() -> list["Client"]:
    """The open ones, for code that has to act on an application's clients unseen."""
    return [client for client in list(_clients) if not client._closed]


class Client:
    """One registry, shared by all of a process's threads.

    Making a client or a watcher starts no thread and touches no network, so both are safe at
    module level. Options may also be given in the URL's query; arguments win.

    url: such as `etcd://10.0.0.1:2379,10.0.0.2:2379`. Default: `$DISCOVERY_URL`.
    ttl: within this many seconds a watcher has a change, or is STALE. Default: 10.
    audit_interval: seconds between comparisons of a whole snapshot. Default: 60.
    ready_timeout: how long after a watch starts its reads wait for the first sync. Default: 5.
    cache_dir: where to keep snapshots, for a process that starts during an outage.
    options: the others in docs/configuration.md, such as `token=` for Consul.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        ttl: float | str | None = None,
        audit_interval: float | str | None = None,
        ready_timeout: float | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **options: object,
    ) -> None:
        url = os.environ.get("DISCOVERY_URL") if url is None else url
        if not url:
            raise ConfigError(
                "no registry URL: pass one, such as etcd://127.0.0.1:2379, or set DISCOVERY_URL"
            )
        options.update(ttl=ttl, audit_interval=audit_interval, ready_timeout=ready_timeout)
        options.update(cache_dir=cache_dir)
        self._backend = backend = load_backend(url, options)
        self._runtime: PerProcess[Runtime] = PerProcess(lambda parent: Runtime(backend, parent))
        self._watchers: dict[Target | Members, Watcher[Any]] = {}
        self._closed = self._closes_at_exit = False
        _clients.add(self)

    @property
    def session(self) -> Session:
        return Session(lambda: self._runtime.get().heartbeat)

    def watch_service(self, name: str) -> ServiceWatcher:
        """The instances of a service. The same name gives the same watcher."""
        return self._watcher(ServiceWatcher, Service(check_name(name)))

    def watch_prefix(self, prefix: str) -> Watcher[bytes]:
        """The keys that start with `prefix`, in full, and their values."""
        if not isinstance(prefix, str):
            raise ConfigError(f"a prefix must be a string, not {prefix!r}")
        return self._watcher(Watcher, Prefix(prefix))

    def watch_members(self) -> Watcher[Member]:
        """The registry's own servers by id, with their health and which of them leads."""
        return self._watcher(Watcher, Members())

    def put(self, key: str, value: bytes | str) -> None:
        """Write a key. Text is stored as UTF-8."""
        check_name(key, "a key")
        if not isinstance(value, bytes | bytearray | str):
            raise ConfigError(f"the value of {key!r} must be bytes or str, not {type(value)}")
        try:
            data = value.encode() if isinstance(value, str) else bytes(value)
        except UnicodeEncodeError as error:
            raise ConfigError(f"the value of {key!r} is not valid text: pass bytes") from error
        self._write(lambda connection: connection.put(key, data))

    def delete(self, key: str) -> None:
        """Remove one key, if it exists."""
        check_name(key, "a key")
        self._write(lambda connection: connection.delete(key))

    def register(
        self, instance: Instance, check: Check | Callable[[], object] | None = None
    ) -> Registration:
        """Keep `instance` in the registry, while `check` passes, until it is closed.

        This returns at once, even if the registry is down. Registering the same name and id
        again updates that registration.
        """
        desk = self._desk()
        return Registration(desk, desk.declare(instance, check, None))

    def registrar(self, owner: str, probation: float = 60.0) -> Registrar:
        """Take charge of `owner`'s records, sparing the inherited for `probation` seconds.

        The probation is counted from the first contact with the registry.
        """
        check_name(owner, "an owner")
        desk = self._desk()
        return Registrar(desk, desk.open_estate(owner, seconds("probation", probation)))

    def close(self) -> None:
        """Withdraw registrations, and stop all threads. Prompt even if the registry is frozen."""
        self._close(deregister=True)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._close(deregister=exc_type is None)

    def __repr__(self) -> str:
        endpoints = ",".join(map(str, self._backend.endpoints))
        return f"<Client of {self._backend.settings.url.backend}://{endpoints}>"

    def _close(self, *, deregister: bool) -> None:
        """Without `deregister`, registrars hand over: a supervisor's end is not its services'."""
        atexit.unregister(self._at_exit)
        runtime = self._runtime.get()
        with runtime.lock:
            self._closed = True
            watchers = self._all_watchers()
        runtime.close([watcher._stop().loop for watcher in watchers], deregister=deregister)

    def _at_exit(self) -> None:
        self._close(deregister=False)  # in a forked child this closes only what the child made

    def _desk(self) -> Desk:
        self._require_open()
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(self._at_exit)
        return self._runtime.get().desk

    def _check(self, instance: Instance) -> None:
        """Raise the `ConfigError` that `register` would, without starting anything."""
        self._backend.check(Record(instance, 0))

    def _all_watchers(self) -> list[Watcher[Any]]:
        return list(self._watchers.values())

    def _require_open(self) -> None:
        if self._closed:
            raise Closed("the client is closed: make a new one")

    def _watcher(self, make: Callable[..., W], target: Target | Members) -> W:
        with self._runtime.get().lock:
            self._require_open()
            watcher = self._watchers.get(target)
            if watcher is None:
                if not isinstance(target, Members):
                    self._backend.check(target)
                watcher = self._watchers[target] = make(
                    target, self._runtime, lambda: self._watchers.pop(target, None)
                )
            return cast(W, watcher)

    def _write(self, request: Callable[[Connection], None]) -> None:
        """Try each endpoint once."""
        self._require_open()
        endpoints = self._runtime.get().endpoints
        for remaining in reversed(range(len(endpoints))):
            try:
                with endpoints.use() as link:
                    return request(link.connection)
            except Unavailable:
                if not remaining:
                    raise
        return None
