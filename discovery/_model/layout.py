"""Where things live in a registry that stores plain keys and values, such as etcd."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from .inspection import Inspection
from .instance import Instance
from .records import Key, Malformed, decode_instance, decode_record
from .settings import Settings
from .target import Entry, Prefix, Service

Row = tuple[str, bytes]  # a path and its value


class Layout:
    """`<root>/<name>/<id>`. Slashes in a name are escaped, so `api` never reaches `api/v2`."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.options.get("root", "/services").rstrip("/") + "/"
        self._settings = settings

    def prefix(self, target: Service | Prefix) -> str:
        """What all of the target's paths start with."""
        if isinstance(target, Prefix):
            return target.prefix
        return self.root + target.name.replace("%", "%25").replace("/", "%2F") + "/"

    def path(self, key: Key) -> str:
        """The path of the record with this service name and id."""
        return self.prefix(Service(key[0])) + key[1]

    def key(self, path: str) -> Key:
        """The service name and id in a record's path."""
        name, _, id = path[len(self.root) :].partition("/")
        return name.replace("%2F", "/").replace("%25", "%"), id

    def service_of(self, path: str) -> str | None:
        """The service whose watchers get this path, if there is one."""
        name = self.key(path)[0]
        return name if name and path.startswith(self.prefix(Service(name))) else None

    def services(self, paths: Iterable[str]) -> Iterator[str]:
        """For paths that are in order."""
        return (name for name, _ in self._grouped((path, b"") for path in paths))

    def inspect(self, rows: Iterable[Row]) -> Iterator[Inspection]:
        """For paths and their values, in the order of the paths."""
        for name, group in self._grouped(rows):
            decode = self.decoder(Service(name))
            for path, value in group:
                entry = decode(path, value, 0)
                draining = getattr(entry.value, "draining", False)
                record = decode_record(name, entry.key, value) if draining else None
                yield Inspection.of(name, entry, record.drain if record else None)

    def decoder(self, target: Service | Prefix) -> Callable[[str, bytes | None, int], Entry]:
        """A function that turns a path, its value and its version into an entry of the target."""
        if isinstance(target, Prefix):
            return Entry
        name, start = target.name, len(self.prefix(target))
        most, depth = self._settings.max_record_bytes, self._settings.max_record_depth
        read = self._custom if self._settings.decode else decode_instance
        too_large = Malformed(f"it is over max_record_bytes={most}")
        new = tuple.__new__  # twice as fast as Entry(...)

        def decode(path: str, value: bytes | None, version: int) -> Entry:
            id = path[start:]
            if value is None:
                return new(Entry, (id, None, version))
            instance = too_large if len(value) > most else read(name, id, value, depth)
            return new(Entry, (id, instance, version))

        return decode

    def _grouped(self, rows: Iterable[Row]) -> Iterator[tuple[str, Iterator[Row]]]:
        name, prefix = None, None

        def service(row: Row) -> str | None:
            nonlocal name, prefix
            if prefix is None or not row[0].startswith(prefix):  # most rows are their neighbour's
                name = self.service_of(row[0])
                prefix = self.prefix(Service(name)) if name else None
            return name

        return ((found, group) for found, group in itertools.groupby(rows, service) if found)

    def _custom(self, name: str, id: str, value: bytes, max_depth: int) -> Instance | Malformed:
        assert self._settings.decode
        try:
            custom = self._settings.decode(name, id, value)
        except Exception as error:
            return Malformed(f"decode= raised {type(error).__name__}: {error}"[:200])
        if custom is None:
            return decode_instance(name, id, value, max_depth)
        return custom if isinstance(custom, Instance) else Malformed("decode= gave no Instance")
