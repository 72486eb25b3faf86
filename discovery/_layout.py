"""Where things live in a registry that stores plain keys and values, such as etcd."""

from collections.abc import Callable

from ._records import Key, decode_instance
from ._target import Entry, Prefix, Service


class Layout:
    """`<root>/<name>/<id>`. Slashes in a name are escaped, so `api` never reaches `api/v2`."""

    def __init__(self, root: str = "/services") -> None:
        self.root = root.rstrip("/") + "/"

    def prefix(self, target: Service | Prefix) -> str:
        if isinstance(target, Prefix):
            return target.prefix
        return self.root + target.name.replace("%", "%25").replace("/", "%2F") + "/"

    def path(self, key: Key) -> str:
        return self.prefix(Service(key[0])) + key[1]

    def key(self, path: str) -> Key:
        name, _, id = path[len(self.root) :].partition("/")
        return name.replace("%2F", "/").replace("%25", "%"), id

    def decoder(self, target: Service | Prefix) -> Callable[[str, bytes | None, int], Entry]:
        """What turns a path, its value and its version into an entry of the target."""
        if isinstance(target, Prefix):
            return Entry
        name, start = target.name, len(self.prefix(target))

        def decode(path: str, value: bytes | None, version: int) -> Entry:
            id = path[start:]
            return Entry(id, None if value is None else decode_instance(name, id, value), version)

        return decode
