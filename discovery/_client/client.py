"""The entry point."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from typing import Any, TypeVar, cast

from .._config import Endpoint
from .._connection import Session, load_backend, registry_url
from .._formats import Drain, Key
from .._locking import Election, Lock
from .._model import (
    ConfigError,
    Instance,
    Member,
    Members,
    Prefix,
    Service,
    Target,
    check_name,
    check_service_name,
    client_closed,
    parse_seconds,
    unquoted,
)
from .._registration import Check, Registrar, Registration, RegistrationManager
from .._routing import ServiceWatcher
from .._threads import Audience, PerProcess, closes_aside
from .._watch import Watcher, move_watcher
from ..backend import Backend, Capability, Connection
from .runtime import Runtime, warn_of_unclosed_clients
from .sharing import find_starter

MAX_NAME = 512

T = TypeVar("T")
W = TypeVar("W", bound=Watcher[Any])

_open: "weakref.WeakKeyDictionary[Client, PerProcess[Runtime]]" = weakref.WeakKeyDictionary()


def open_clients() -> list["Client"]:
    """Every client that is not closed, for hooks that are not told which client to use."""
    return [client for ref in _open.keyrefs() if (client := ref())]


def runtime_of(client: "Client") -> PerProcess[Runtime]:
    try:
        return _open[client]
    except KeyError:
        raise client_closed() from None


def ask(client: "Client", request: Callable[[Connection], T]) -> T:
    """Make a request of the client's registry, trying each endpoint once."""
    return runtime_of(client).get().failover.ask(request)


@contextlib.contextmanager
def connect_to(client: "Client", endpoint: Endpoint) -> Iterator[Connection]:
    """Raises `Unavailable` if the endpoint belongs to another registry than the client's."""
    with runtime_of(client).get().failover.direct(endpoint) as link:
        yield link.connection


class Client:
    """One registry, shared by all of a process's threads.

    Making a client or a watcher starts no thread and touches no network, so both are safe at
    module level. Options may also be given in the URL's query; arguments win.

    url: such as `etcd://10.0.0.1:2379,10.0.0.2:2379`. Default: `$DISCOVERY_URL`.
    ttl: within this many seconds a watcher has a change, or is STALE. Default: 10.
    audit_interval: seconds between comparisons of a whole snapshot. Default: 60.
    ready_timeout: how long after a watch starts its reads wait for the first sync. Default: 5.
    cache_dir: where to keep snapshots, for a process that starts during an outage.
    share: whether watches go through one relay process per host, or its socket's directory.
    advertise: the address, interface or network that a host of 0.0.0.0 or :: stands for.
    options: the others in docs/configuration.md, such as `token=` for Consul.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        ttl: float | str | timedelta | None = None,
        audit_interval: float | str | timedelta | None = None,
        ready_timeout: float | str | timedelta | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        share: bool | str | os.PathLike[str] | None = None,
        advertise: str | None = None,
        **options: object,
    ) -> None:
        url = registry_url(url)
        options.update(ttl=ttl, audit_interval=audit_interval, ready_timeout=ready_timeout)
        options.update(cache_dir=cache_dir, share=share, advertise=advertise)
        self._watchers: dict[Target | Members, Watcher[Any]] = {}
        self._closed = self._closes_at_exit = False
        self._session_audience = Audience()
        self._configure(url, options)
        warn_of_unclosed_clients(self._backend)

    @property
    def backend(self) -> Backend:
        """The registry's settings, endpoints and capabilities."""
        return self._backend

    @property
    def watchers(self) -> Mapping[Target | Members, Watcher[Any]]:
        """The watchers that are open now, by what they watch."""
        return self._watchers.copy()

    @property
    def registrations(self) -> Mapping[Key, Registration]:
        """This process's registrations by service name and id, until each has been withdrawn."""
        manager = self._runtime.get().registrations
        return {record.key: Registration(manager, record) for record in manager.desired.all()}

    @property
    def session(self) -> Session:
        return Session(lambda: self._runtime.get().heartbeat, self._session_audience)

    def watch_service(self, name: str) -> ServiceWatcher:
        """The instances of a service. The same name gives the same watcher."""
        name = check_service_name(name)
        if unquoted(name) != name:  # it would only ever be empty
            raise ConfigError(f"the service name {name!r} is in quotes: leave those out")

        def is_registering() -> bool:
            records = self._runtime.get().registrations.desired.all()
            return any(record.key[0] == name and record.wanted for record in records)

        make = functools.partial(ServiceWatcher, is_registering=is_registering)
        return self._watcher(make, Service(name))

    def watch_prefix(self, prefix: str) -> Watcher[bytes]:
        """The keys that start with `prefix`, in full, and their values."""
        if not isinstance(prefix, str):
            raise ConfigError(f"a prefix must be a string, not {prefix!r}")
        return self._watcher(Watcher, Prefix(prefix))

    def watch_members(self) -> Watcher[Member]:
        """The registry's own servers by id, with their health and which of them leads."""
        self._backend.require(Capability.MEMBERS)
        return self._watcher(Watcher, Members())

    def services(self) -> list[str]:
        """The names of the services that have a record, sorted. This asks the registry."""
        return sorted(ask(self, lambda connection: connection.service_names()))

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
        manager = self._registrations()
        return Registration(manager, manager.declare(instance, check))

    def registrar(self, owner: str, probation: float = 60.0) -> Registrar:
        """Take charge of `owner`'s records, sparing the inherited for `probation` seconds.

        The probation is counted from the first contact with the registry.
        """
        check_name(owner, "an owner")
        self._require_open()
        if (layout := self._backend.service_layout()) and layout.style != "default":
            raise ConfigError(f"layout={layout.style} is only for reading, so it has no registrar")
        manager = self._registrations()
        seconds = parse_seconds("probation", probation)
        return Registrar(manager, manager.open_ownership(owner, seconds))

    def lock(self, name: str) -> Lock:
        """A lock that is not acquired yet. Making one starts nothing."""
        return Lock(self._lock_name(name), lambda: self._runtime.get().locks)

    def election(self, name: str, candidate: str | None = None) -> Election:
        """Begin to campaign under the name `candidate`. Without one, only observe."""
        name = self._lock_name(name)
        if candidate is not None:
            _check_text(candidate, "a candidate")
        return Election(name, candidate, lambda: self._runtime.get().locks)

    def close(self) -> None:
        """Let go of registrations and locks, and stop. Prompt even if the registry is frozen."""
        self._close(deregister=True)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._close(deregister=exc_type is None)

    def __repr__(self) -> str:
        endpoints = ",".join(map(str, self._backend.endpoints))
        return f"<Client of {self._backend.settings.url.backend}://{endpoints}>"

    def _configure(self, url: str, options: Mapping[str, object]) -> None:
        backend = load_backend(url, options)
        starter = find_starter(backend, url, options)
        self._backend = backend
        self._runtime: PerProcess[Runtime] = PerProcess(
            lambda parent: Runtime(backend, parent, starter)
        )
        _open[self] = self._runtime

    def _close(self, *, deregister: bool) -> None:
        """Without `deregister`, registrars leave their records to the next process."""
        atexit.unregister(self._at_exit)
        runtime = self._runtime.get()
        with runtime.lock:
            self._closed = True
            _open.pop(self, None)
        self._session_audience.dismiss()
        self._stop(runtime, deregister=deregister)

    @closes_aside
    def _stop(self, runtime: Runtime, *, deregister: bool) -> None:
        runtime.close(deregister=deregister)
        for watcher in self.watchers.values():
            watcher.close()

    def _at_exit(self) -> None:
        self._close(deregister=False)  # in a forked child this closes only what the child made

    def _registrations(self) -> RegistrationManager:
        self._prepare_for(Capability.REGISTRATION)
        return self._runtime.get().registrations

    def _lock_name(self, name: str) -> str:
        self._prepare_for(Capability.LOCKS)
        name = name.strip() if isinstance(name, str) else name
        return self._backend.lock_name(_check_text(name, "a lock's name"))

    def _prepare_for(self, capability: Capability) -> None:
        """Require the capability, and have the client let go of what it holds at exit."""
        self._require_open()
        self._backend.require(capability)
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(self._at_exit)

    def _require_open(self) -> None:
        if self._closed:
            raise client_closed()

    def _watcher(self, make: Callable[..., W], target: Target | Members) -> W:
        with self._runtime.get().lock:
            self._require_open()
            watcher = self._watchers.get(target)
            if watcher is None:
                if not isinstance(target, Members):
                    self._backend.check(target)
                watcher = self._watchers[target] = make(
                    target,
                    lambda: self._runtime.get().watches,
                    lambda: self._watchers.pop(target, None),
                )
            return cast(W, watcher)

    def _write(self, request: Callable[[Connection], None]) -> None:
        self._backend.require(Capability.KEYS)
        ask(self, request)


def _check_text(text: str, what: str) -> str:
    if len(check_name(text, what)) > MAX_NAME or not text.isprintable():
        raise ConfigError(f"{what} must be printable text of at most {MAX_NAME} characters")
    return text


def register_server(
    client: Client, instance: Instance, check: Check | None, drains: MutableMapping[str, Drain]
) -> Registration:
    """As `client.register`, for a process that registers a server which may outlive it.

    An operator's drain is kept in `drains`, under the service's name, before it is confirmed.
    Whatever is registered with the same mapping is drained too.
    """
    manager = client._registrations()  # noqa: SLF001
    return Registration(manager, manager.declare(instance, check, drains=drains))


def move_client(client: Client, url: str, options: Mapping[str, object]) -> None:
    """Point it at another registry. Its watchers come along, and its registrations end.

    Only a registry in memory is contacted before the next use.
    """
    old = runtime_of(client).get()
    client._configure(url, options)  # noqa: SLF001
    for watcher in client.watchers.values():
        move_watcher(watcher, start=client.backend.settings.url.backend == "memory")
    old.close(deregister=True)
