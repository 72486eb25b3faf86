"""`Client`, the library's entry point, and the functions that need its private parts."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from datetime import timedelta
from types import MappingProxyType
from typing import Any, TypeVar, cast, overload

from .._config import Endpoint
from .._connection import Failover, Registry, Session, Urls, load_registries
from .._formats import Drain, Key
from .._keys import Config, ConfigWatch, check_prefixes, to_bytes, update, write
from .._locking import Election, Lock, fence_of
from .._model import (
    ConfigError,
    Configuration,
    DiscoveryError,
    Instance,
    Member,
    Members,
    Prefix,
    Service,
    Watched,
    check_callable,
    check_name,
    check_service_name,
    client_closed,
    parse_seconds,
    unquoted,
    within,
)
from .._registration import (
    Check,
    Registrar,
    Registration,
    RegistrationManager,
    advertised,
    register,
)
from .._routing import ServiceWatcher
from .._threads import Audience, PerProcess, closes_aside, deadline_after
from .._union import UnionPart, UnionWatch
from .._watch import CompositeManager, Manager, Watcher, WatchManager, move_watcher
from ..backend import Backend, Capability, Connection
from .parts import parts_with, registering_parts
from .runtime import Runtime, warn_of_unclosed_clients
from .sharing import find_starter

MAX_NAME = 512

T = TypeVar("T")
W = TypeVar("W", bound=Watcher[Any])

_open: "weakref.WeakKeyDictionary[Client, PerProcess[Runtime]]" = weakref.WeakKeyDictionary()


def open_clients() -> list["Client"]:
    """Return every client that is not closed, for hooks that are not told which client to use."""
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
    """Connect to one endpoint. Raise `Unavailable` if it is not of the client's registry."""
    with runtime_of(client).get().failover.direct(endpoint) as link:
        yield link.connection


class Client:
    """A client of one registry or several, to be shared by all of a process's threads.

    Making a client or a watcher starts no thread and touches no network, so both are safe at
    module level. Options may also be given in the URL's query; arguments win.

    url: such as `etcd://10.0.0.1:2379,10.0.0.2:2379`. Default: `$DISCOVERY_URL`. With a list, a
        service has the instances of all the registries. Keys, locks and members use the first.
    fallback: a registry, or a list, whose instances are used only when no other is usable.
    ttl: a watcher sees each change within this many seconds, or else turns STALE. Default: 10.
    audit_interval: seconds between comparisons of a whole snapshot with the registry. Default: 60.
    ready_timeout: how long after a watch starts its reads wait for the first sync. Default: 5.
    cache_dir: where to keep snapshots, for a process that starts during an outage.
    share: True to watch through one relay process per host, or the directory for its socket.
    advertise: the address, interface or network that a host of 0.0.0.0 or :: stands for.
    options: the others in docs/configuration.md, such as `token=` for Consul.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        fallback: str | Sequence[str] | None = None,
        ttl: float | str | timedelta | None = None,
        audit_interval: float | str | timedelta | None = None,
        ready_timeout: float | str | timedelta | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        share: bool | str | os.PathLike[str] | None = None,
        advertise: str | None = None,
        **options: object,
    ) -> None:
        options.update(ttl=ttl, audit_interval=audit_interval, ready_timeout=ready_timeout)
        options.update(cache_dir=cache_dir, share=share, advertise=advertise, fallback=fallback)
        self._set_up(load_registries(url, options))
        warn_of_unclosed_clients(self._backend)

    @property
    def backend(self) -> Backend:
        """The first registry's settings, endpoints and capabilities."""
        return self._backend

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The backend of each registry, in the order of `Status.sources`. Fallbacks come last."""
        return tuple(each.backend for each in self._parts)

    @property
    def watchers(self) -> Mapping[Watched, Watcher[Any]]:
        """The watchers that are open now, by what they watch."""
        return self._watchers.copy()

    @property
    def registrations(self) -> Mapping[Key, Registration]:
        """This process's registrations by service name and id, until each has been withdrawn."""
        records: dict[Key, dict[RegistrationManager, Any]] = {}
        for manager in (each._runtime.get().registrations for each in self._parts):
            for record in manager.desired.all():
                records.setdefault(record.key, {})[manager] = record
        return {key: Registration(each) for key, each in records.items()}

    @property
    def session(self) -> Session:
        return Session(lambda: self._runtime.get().heartbeat, self._session_audience)

    def watch_service(self, name: str) -> ServiceWatcher:
        """Return a watcher of a service's instances. The same name gives the same watcher."""
        name = check_service_name(name)
        if unquoted(name) != name:  # such a service would always be empty
            raise ConfigError(f"the service name {name!r} is in quotes: leave those out")

        def is_registering() -> bool:
            managers = (each._runtime.get().registrations for each in self._parts)
            records = (record for each in managers for record in each.desired.all())
            return any(record.key[0] == name and record.wanted for record in records)

        make = functools.partial(ServiceWatcher, is_registering=is_registering)
        parts_with(self, target := Service(name))
        return self._watcher(make, target, functools.partial(self._service_manager, target))

    def watch_prefix(self, prefix: str) -> Watcher[bytes]:
        """Return a watcher of the keys that start with `prefix`. Its keys include the prefix."""
        if not isinstance(prefix, str):
            raise ConfigError(f"a prefix must be a string, not {prefix!r}")
        self._backend.check(target := Prefix(prefix))
        return self._watcher(Watcher, target, self._watches)

    def watch_members(self) -> Watcher[Member]:
        """Return a watcher of the registry's servers by id, with their health and which leads."""
        self._backend.require(Capability.MEMBERS)
        return self._watcher(Watcher, Members(), self._watches)

    def services(self) -> list[str]:
        """Ask every registry for the names of the services that have a record, and sort them."""
        names: set[str] = set()
        for part in self._parts:
            try:
                names.update(ask(part, lambda connection: connection.service_names()))
            except DiscoveryError as error:
                if not self._others:
                    raise
                raise within(part.backend.identity(), error) from error
        return sorted(names)

    @overload
    def watch_config(self, prefixes: str | Sequence[str]) -> Config[Mapping[str, str]]: ...
    @overload
    def watch_config(
        self, prefixes: str | Sequence[str], *, parse: Callable[[dict[str, str]], T]
    ) -> Config[T]: ...
    def watch_config(
        self,
        prefixes: str | Sequence[str],
        *,
        parse: Callable[[dict[str, str]], Any] = MappingProxyType,
    ) -> Config[Any]:
        """Follow the keys under the prefixes as one value. For the same key, a later prefix wins.

        `parse` gets a dict from each key, without its prefix, to its text. It runs in the
        background, once for each change. If it raises, the last good value stays.
        """
        check_callable(parse, "parse")
        for prefix in (listed := check_prefixes(prefixes)):
            self._backend.check(Prefix(prefix))
        target = Configuration(", ".join(listed))

        def manager() -> Manager:
            watches = self._runtime.get().watches
            make = functools.partial(ConfigWatch, target, listed, parse, watches)
            return CompositeManager(watches.settings, make)

        return Config(self._watcher(Watcher, target, manager))

    def get(self, key: str) -> bytes | None:
        """Read a key's current value from a quorum. Return None if there is no such key."""
        check_name(key, "a key")
        found = self._failover(Capability.KEYS).ask(lambda connection: connection.get(key))
        return found.value if found else None

    def put(self, key: str, value: bytes | str) -> None:
        """Write a key. Text is stored as UTF-8."""
        data = to_bytes(key, value)
        self._failover(Capability.KEYS).ask(lambda connection: connection.put(key, data))

    def delete(self, key: str) -> None:
        """Remove one key, if it exists."""
        check_name(key, "a key")
        self._failover(Capability.KEYS).ask(lambda connection: connection.delete(key))

    def update(
        self,
        key: str,
        change: Callable[[bytes | None], bytes | str | None],
        timeout: float | None = 10.0,
    ) -> bytes | None:
        """Replace a key's value by `change(old)`, and return the new value.

        None stands for a missing key, both as `old` and as the result. If another writer changes
        the key first, `change` is called again. `OutcomeUnknown` means that a reply was lost, so
        the key may have been written. After any other error from the registry, nothing was written.
        """
        check_name(key, "a key")
        check_callable(change, "change")
        return update(self._failover(Capability.TRANSACTIONS), key, change, deadline_after(timeout))

    def write(self, values: Mapping[str, bytes | str | None], *, lock: Lock | None = None) -> None:
        """Write several keys atomically: all of them, or none. A value of None deletes its key.

        With `lock`, the registry checks in the same step that the lock is still held. If it is not,
        nothing is written and `LockLost` is raised.
        """
        failover = self._failover(Capability.TRANSACTIONS)
        write(failover, values, None if lock is None else fence_of(lock))

    def register(
        self, instance: Instance, check: Check | Callable[[], object] | None = None
    ) -> Registration:
        """Keep `instance` registered while `check` passes, until the registration is closed.

        This returns at once, even if the registry is down. Registering the same name and id
        again updates that registration.
        """
        return self._register(instance, check, None)

    def registrar(self, owner: str, probation: float = 60.0) -> Registrar:
        """Return a registrar whose records belong to the name `owner`, and can outlive a process.

        Records that an earlier process left under that name are kept for `probation` seconds from
        the first contact with the registry. Any that were not registered again are then removed.
        """
        check_name(owner, "an owner")
        managers, seconds = self._registrations(), parse_seconds("probation", probation)
        self._close_at_exit()
        return Registrar({each: each.open_ownership(owner, seconds) for each in managers})

    def lock(self, name: str) -> Lock:
        """Return a lock that is not acquired yet. This starts no thread and sends no request."""
        return Lock(self._lock_name(name), lambda: self._runtime.get().locks)

    def election(self, name: str, candidate: str | None = None) -> Election:
        """Join the election `name`, campaigning as `candidate`. With no candidate, only observe."""
        name = self._lock_name(name)
        if candidate is not None:
            _check_text(candidate, "a candidate")
        return Election(name, candidate, lambda: self._runtime.get().locks)

    def close(self) -> None:
        """Withdraw registrations, release locks and stop all background work.

        This returns promptly even if the registry does not answer.
        """
        self._close(deregister=True)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._close(deregister=exc_type is None)

    def __repr__(self) -> str:
        urls = (
            f"{each.settings.url.backend}://{','.join(map(str, each.endpoints))}"
            for each in self.backends
        )
        return f"<Client of {' and '.join(urls)}>"

    @property
    def _parts(self) -> list["Client"]:
        """One client for each registry: this one for the first, and an inner one for each other."""
        return [self, *self._others]

    def _set_up(self, registries: Sequence[Registry]) -> None:
        self._watchers: dict[Watched, Watcher[Any]] = {}
        self._closed = self._closes_at_exit = False
        self._session_audience = Audience()
        self._configure(registries)

    def _configure(self, registries: Sequence[Registry]) -> None:
        url, options, backend, is_fallback = registries[0]
        starter, others = find_starter(backend, url, options), []
        for registry in registries[1:]:
            others.append(other := Client.__new__(Client))
            other._set_up([registry])
        self._backend, self._is_fallback, self._others = backend, is_fallback, others
        self._runtime: PerProcess[Runtime] = PerProcess(
            lambda parent: Runtime(backend, parent, starter)
        )
        _open[self] = self._runtime

    def _close(self, *, deregister: bool) -> None:
        """Close the client. Without `deregister`, registrars leave records to the next process."""
        atexit.unregister(self._at_exit)
        runtimes = [each._mark_closed() for each in self._parts]
        self._session_audience.dismiss()
        self._stop(runtimes, deregister=deregister)

    def _mark_closed(self) -> Runtime:
        runtime = self._runtime.get()
        with runtime.lock:
            self._closed = True
            _open.pop(self, None)
        return runtime

    @closes_aside
    def _stop(self, runtimes: list[Runtime], *, deregister: bool) -> None:
        for finish in [each.begin_to_close(deregister=deregister) for each in runtimes]:
            finish()
        for watcher in self.watchers.values():
            watcher.close()

    def _at_exit(self) -> None:
        self._close(deregister=False)  # in a forked child this closes only what the child made

    def _registrations(self) -> list[RegistrationManager]:
        self._require_open()
        return [each._runtime.get().registrations for each in registering_parts(self)]

    def _register(
        self,
        instance: Instance,
        check: Check | Callable[[], object] | None,
        drains: MutableMapping[str, Drain] | None,
    ) -> Registration:
        managers = self._registrations()
        self._close_at_exit()
        return register(dict.fromkeys(managers), instance, check, drains)

    def _lock_name(self, name: str) -> str:
        self._require_open()
        self._backend.require(Capability.LOCKS)
        self._close_at_exit()
        name = name.strip() if isinstance(name, str) else name
        return self._backend.lock_name(_check_text(name, "a lock's name"))

    def _close_at_exit(self) -> None:
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(self._at_exit)

    def _require_open(self) -> None:
        if self._closed:
            raise client_closed()

    def _watcher(
        self, make: Callable[..., W], target: Watched, manager: Callable[[], Manager]
    ) -> W:
        with self._runtime.get().lock:
            self._require_open()
            if (watcher := self._watchers.get(target)) is None:
                forget = functools.partial(self._watchers.pop, target, None)
                watcher = self._watchers[target] = make(target, manager, forget)
            return cast(W, watcher)

    def _watches(self) -> WatchManager:
        return self._runtime.get().watches

    def _service_manager(self, target: Service) -> Manager:
        if not self._others:
            return self._watches()
        parts = [UnionPart(each._watches(), each._is_fallback) for each in self._parts]
        return CompositeManager(self.backend.settings, functools.partial(UnionWatch, target, parts))

    def _failover(self, capability: Capability) -> Failover:
        self._backend.require(capability)
        return runtime_of(self).get().failover


def _check_text(text: str, what: str) -> str:
    if len(check_name(text, what)) > MAX_NAME or not text.isprintable():
        raise ConfigError(f"{what} must be printable text of at most {MAX_NAME} characters")
    return text


def check_instance(client: Client, instance: Instance) -> Instance:
    """Return the instance as it would be advertised, or raise the `ConfigError` of `register`."""
    return next(iter(advertised(client._registrations(), instance).values()))


def register_server(
    client: Client, instance: Instance, check: Check | None, drains: MutableMapping[str, Drain]
) -> Registration:
    """Like `client.register`, for a process that registers a server which may outlive it.

    An operator's drain is stored in `drains`, under the service's name, before it is confirmed.
    Whatever is later registered with the same mapping is drained too.
    """
    return client._register(instance, check, drains)


def move_client(client: Client, url: Urls, options: Mapping[str, object]) -> None:
    """Point the client at other registries. Its watchers move too, and its registrations end.

    Until the client's next use, only `memory://` registries are contacted.
    """
    old, others = runtime_of(client).get(), client._others
    client._configure(load_registries(url, options))
    is_in_memory = all(each.settings.url.backend == "memory" for each in client.backends)
    for watcher in client.watchers.values():
        move_watcher(watcher, start=is_in_memory)
    old.close(deregister=True)
    for other in others:
        other.close()
