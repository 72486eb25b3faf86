"""A backend that can only watch services: its connection needs `read` and `follow`."""

import os
import stat
import threading
from urllib.parse import unquote

from discovery.backend import (
    Backend,
    Batch,
    ConfigError,
    Connection,
    Endpoint,
    Entry,
    PollingStream,
    Service,
    Settings,
    Stream,
    Target,
    Unavailable,
)
from discovery.toolkit import PerProcess

from .document import Services, parse

POLL = 0.2


class FileBackend(Backend):
    transports = ("unix",)  # an endpoint is a path
    max_backoff = POLL  # so that a repaired file is seen as soon as any other edit

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, default_transport="unix")
        path = unquote(settings.url.hosts, errors="surrogateescape")
        if path.lower().startswith("localhost/"):
            path = path[len("localhost") :]
        if not path or "\0" in path:
            raise ConfigError("file:// needs a path, as in file:///etc/services.json")
        if settings.decode:
            raise ConfigError("file:// has one format, so it takes no decode=")
        # Symlinks are not resolved here: a ConfigMap is updated by swapping one.
        self.endpoints = (Endpoint(os.path.abspath(os.path.expanduser(path)), 0, "unix"),)
        self._connection = FileConnection(self.endpoints[0].host, settings)

    def connect(self, endpoint: Endpoint) -> Connection:
        return self._connection  # always the same connection, so its revision never goes back


class FileConnection(Connection):
    """Reads the file. The revision goes up by one whenever this client sees new contents.

    Each read compares the bytes, because a file's size and times can miss a quick edit.
    """

    has_one_revision = True

    def __init__(self, path: str, settings: Settings) -> None:
        self._path = path
        self._settings = settings
        self._lock: PerProcess[threading.Lock] = PerProcess(lambda parent: threading.Lock())
        self._latest: tuple[int, bytes | None, Services | str] = 0, None, {}

    def read(self, target: Target) -> Batch:
        assert isinstance(target, Service)
        revision, services = self._current()
        entries = [Entry(*each) for each in services.get(target.name, {}).items()]
        return Batch(revision, entries, complete=True)

    def follow(self, target: Target, revision: int) -> Stream:
        return PollingStream(self, target, revision, POLL)

    def service_names(self) -> list[str]:
        return [name for name, instances in self._current()[1].items() if instances]

    def _current(self) -> tuple[int, Services]:
        with self._lock.get():
            revision, known, services = self._latest
            if (data := self._load()) != known:
                revision += 1
                try:
                    services = parse(data)
                except ValueError as error:
                    services = str(error)  # kept, so that retries do not parse it again
                self._latest = revision, data, services
        if isinstance(services, str):
            raise Unavailable(f"{self._path} is half-written or invalid: {services}")
        return revision, services

    def _load(self) -> bytes:
        try:
            found = os.stat(self._path)
            if not stat.S_ISREG(found.st_mode):  # a pipe or a device could block for ever
                raise Unavailable(f"{self._path} is not a regular file")
            self._settings.check_size(self._path, size=found.st_size)
            with open(self._path, "rb") as file:
                return file.read()
        except OSError as error:
            raise Unavailable(f"cannot read {self._path}: {error.strerror}") from None
