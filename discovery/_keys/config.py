"""The keys under some prefixes, parsed into one value. If parsing fails, the last value stays."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import attrs

from .._model import (
    Batch,
    Change,
    ConfigError,
    Configuration,
    Entry,
    NotReady,
    Prefix,
    State,
    Status,
    check_callable,
)
from .._threads import KNOWN_PID, Process, Subscription
from .._watch import Composite, Failed, MergedStore, Part, Watcher, WatchManager, store_of

log = logging.getLogger("discovery")

T = TypeVar("T")
Parse = Callable[[dict[str, str]], Any]

_KEY = "value"
MAX_NAMED = 10  # the most keys that an error names


def check_prefixes(prefixes: str | Iterable[str]) -> tuple[str, ...]:
    """Check the prefixes. A set is refused, since their order decides which prefix wins."""
    listed = [prefixes] if isinstance(prefixes, str) else prefixes
    if not (isinstance(listed, list | tuple) and listed and all(type(p) is str for p in listed)):
        raise ConfigError(f"give a list of prefixes, such as ['base/', 'app/'], not {prefixes!r}")
    for prefix in listed:
        if not prefix.strip():  # as from a variable that is not set. It would match every key.
            raise ConfigError("a prefix is empty: give one such as 'app/'")
        if re.search(r"""[*,'"]|/\s""", prefix):
            raise ConfigError(
                f"the prefix {prefix!r} looks like a pattern or a list: give a list of plain"
                " prefixes, such as ['base/', 'app/']"
            )
        if prefix != prefix.strip() or prefix[-1:].isalnum():
            raise ConfigError(
                f"the prefix {prefix!r} must end with a separator, as in {prefix.strip() + '/'!r}."
                " Otherwise 'app' would also match the keys under 'apple/'."
            )
    return tuple(listed)


@attrs.frozen(eq=False)
class _Parsed:
    source: Mapping[str, bytes] = attrs.field(repr=False)
    value: Any = attrs.field(repr=False)


class _ConfigStore(MergedStore):
    rejection: ConfigError | None = None
    """Set while the registry's keys do not parse. Freshness proofs are ignored during that time."""

    def status(self) -> Status:
        status = super().status()
        revision = min(each.revision for each in status.sources)
        status = attrs.evolve(status, revision=revision, sources=())
        if rejection := self.rejection:
            state = State.STALE if status.state is State.LIVE else status.state
            return attrs.evolve(status, state=state, last_error=rejection)
        return status

    def report(self) -> None:
        with self.reporting:
            if self.rejection:
                self.apply(Failed(self.rejection))
                self.notifier.check()
            else:
                super().report()


class ConfigWatch(Composite):
    def __init__(
        self,
        target: Configuration,
        prefixes: tuple[str, ...],
        parse: Parse,
        watches: WatchManager,
        parent: "ConfigWatch | None",
    ) -> None:
        self._target, self._prefixes, self._parse = target, prefixes, parse
        self._good: _Parsed | None = parent._good if parent else None
        self._rejected: Mapping[str, bytes] | None = parent._rejected if parent else None
        self._revision = 0
        # A prefix inside another gets no watch of its own, or half of a write could be seen.
        inner = {p for p in prefixes for other in prefixes if p != other and p.startswith(other)}
        parts = []
        for index, prefix in enumerate(map(Prefix, sorted(set(prefixes) - inner))):
            inherited = parent.parts[index].watch if parent else None
            parts.append(Part(str(prefix), watches, watches.create(prefix, (), inherited)))
        self._store = _ConfigStore(target, parts, watches, parent.store if parent else None)
        self._store.rejection = parent._store.rejection if parent else None
        super().__init__(parts, [self._store])

    @property
    def is_hopeless(self) -> bool:
        """Whether waiting is useless. Invalid keys count only if they came from the registry.

        Keys from the disk cache or the parent process may have been corrected since.
        """
        watches = [each.watch for each in self.parts if each.watch]
        is_invalid = self._store.rejection and all(each.store.state.position for each in watches)
        return bool(is_invalid) or any(each.is_hopeless for each in watches)

    def merge(self, index: int, change: Change[bytes]) -> None:
        if not all(each.is_known for each in self.parts):
            return
        source = {
            key.removeprefix(prefix): value
            for prefix in self._prefixes
            for part in self.parts
            for key, value in (part.latest or {}).items()
            # Consul's web page makes an empty key for each folder.
            if key.startswith(prefix) and (value or not key.endswith("/"))
        }
        if source == self._rejected:
            return
        if not (self._good and source == self._good.source):
            try:
                self._good = _Parsed(source, self._parse(_as_text(source)))
            except BaseException as error:
                self._reject(source, error)
                return
        if self._rejected is not None:
            log.info("%s is valid again", self._target)
        self._rejected = self._store.rejection = None
        self._revision += 1
        self._store.take(Batch(self._revision, [Entry(_KEY, self._good)], complete=True))

    def _reject(self, source: Mapping[str, bytes], error: BaseException) -> None:
        """Record and log that `source` is invalid.

        The text of `error` may quote a secret, so it is left out and kept only in `__cause__`.
        """
        problem = f"parse raised {type(error).__name__}"
        if isinstance(error, _NotText):
            problem = f"the value of {error.args[0]!r} is not UTF-8 text"
        if good := self._good:
            keys = sorted({key for key, _ in source.items() ^ good.source.items()})
            problem += f", after a change to {', '.join(map(repr, keys[:MAX_NAMED]))}"
            problem += ". The last good value stays in use"
        rejection = ConfigError(f"{self._target} is invalid: {problem}.")
        rejection.__cause__ = error
        self._rejected, self._store.rejection = source, rejection
        log.warning("%s", rejection)


class _NotText(ValueError):
    """A value is not UTF-8. The argument is its key."""


def _as_text(source: Mapping[str, bytes]) -> dict[str, str]:
    texts = {}
    for key, value in source.items():
        try:
            texts[key] = value.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise _NotText(key) from None
    return texts


class Config(Generic[T]):
    """The keys under some prefixes, parsed into one `value` that follows their changes.

    Get one from `Client.watch_config`. It starts on first use, and is safe from any thread.
    """

    def __init__(self, watcher: Watcher[Any]) -> None:
        self._watcher = watcher
        # The pid, that process's store, the snapshot that the value came from, and the value.
        self._cached: tuple[int, Any, Any, Any] = -1, None, None, None

    @property
    def value(self) -> T:
        """The last value that parsed successfully, even while the status is STALE.

        Read it once for settings that belong together, since the next read may give a newer value.
        Until there is a first value, this waits like `Watcher.snapshot()`, then raises `NotReady`.
        """
        pid, store, snapshot, value = self._cached
        if pid != KNOWN_PID[0] or store.snapshot is not snapshot or store.closed:
            pid, store = Process().pid, store_of(self._watcher)
            try:
                snapshot = self._watcher.snapshot()
            except NotReady as error:
                raise error from (store.rejection or error).__cause__
            value = snapshot[_KEY].value
            if self._watcher.started:
                self._cached = pid, store, snapshot, value
        return value  # type: ignore[no-any-return]

    @property
    def status(self) -> Status:
        """The status of the watch. It is also STALE while the registry's keys do not parse."""
        return self._watcher.status

    def subscribe(self, listener: Callable[[T], object]) -> Subscription:
        """Call `listener` with the value, and then with each new one, in order."""
        check_callable(listener, "a listener")
        return self._watcher.subscribe(lambda change: listener(change.snapshot[_KEY].value))

    def close(self) -> None:
        self._watcher.close()

    def __enter__(self) -> "Config[T]":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._watcher).replace("<Watcher of ", "<", 1)
