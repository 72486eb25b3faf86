"""Where things live in a registry that stores plain keys and values, such as etcd."""

from collections.abc import Callable

from .instance import Instance
from .records import Key, Malformed, decode_instance
from .settings import Settings
from .target import Entry, Prefix, Service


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

    def _custom(self, name: str, id: str, value: bytes, max_depth: int) -> Instance | Malformed:
        assert self._settings.decode
        try:
            custom = self._settings.decode(name, id, value)
        except Exception as error:
            return Malformed(f"decode= raised {type(error).__name__}: {error}"[:200])
        if custom is None:
            return decode_instance(name, id, value, max_depth)
        return custom if isinstance(custom, Instance) else Malformed("decode= gave no Instance")
