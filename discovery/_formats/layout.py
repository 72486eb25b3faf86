"""Where things live in a registry that stores plain keys and values, such as etcd."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from .._config import Settings
from .._model import ConfigError, Entry, Instance, Prefix, Service
from .._threads import may_write
from .frameworks import FRAMEWORKS
from .inspection import Inspection
from .records import Key, Malformed, decode_instance, decode_record, decode_with

Row = tuple[str, bytes]  # a path and its value

# Matches a lock's key, `<lock>/<lease id in hex>`. Digits alone are more likely a time stamp.
_is_contender = re.compile(r".*/(?![0-9]*$)[0-9a-f]{14,16}", re.DOTALL).fullmatch
_A_LOCK = Malformed("it is the key of a lock or an election, which has no place under a service")


class Layout:
    """Maps services and instances to a registry's paths, and decodes the values stored there.

    A path is `<root>/<name>/<id>` by default, with the name's slashes escaped so that a watch of
    `api` never sees `api/v2`. `style` may instead be one of `STYLES`, or a key template such as
    `/apps/{name}/nodes/`.
    """

    STYLES = ("default", *FRAMEWORKS)

    def __init__(self, settings: Settings, style: str = "default") -> None:
        self._settings = settings
        self._read: Callable[[str, str, bytes, int], Instance | Malformed] = _plain
        self.style = style.strip() if "{" in style else style.strip().lower().replace("_", "-")
        self.root, self._infix = "/services/", "/"
        self._spell: Callable[[str], str] = _escaped
        root = settings.options.get("root")
        if framework := FRAMEWORKS.get(self.style):
            self.root, self._infix, self._spell = framework.root, framework.infix, framework.spell
            self._read = functools.partial(decode_with, framework.read)
        elif self.style != "default":
            self.root, self._infix = _parse_template(self.style)
            self._spell = str
            if root is not None:
                raise ConfigError("a key template as layout= has its own root: leave root= out")
        if root is not None:
            self.root = _checked_root(root.rstrip("/") + "/")
        self.may_nest = self.style in ("go-zero", "kratos")
        """Whether one service's keys can lie under another's, as `shop/cart`'s under `shop`'s."""

    def prefix(self, target: Service | Prefix) -> str:
        """What all of the target's paths start with."""
        if isinstance(target, Prefix):
            return target.prefix
        return self.root + self._spell(target.name) + self._infix

    def path(self, key: Key) -> str:
        """The path of the record with this service name and id."""
        return self.prefix(Service(key[0])) + key[1]

    def key(self, path: str) -> Key:
        """The service name and id in a record's path."""
        rest = path[len(self.root) :]
        if self.style == "default":
            name, _, id = rest.partition("/")
            return name.replace("%2F", "/").replace("%25", "%"), id
        name, _, id = rest.rpartition("/") if self.may_nest else rest.partition(self._infix)
        # go-zero has no root, so only the number at the end tells its keys from all others.
        return ("", rest) if self.style == "go-zero" and not id.isdecimal() else (name, id)

    def service_of(self, path: str) -> str | None:
        """The service whose watchers get this path, if there is one."""
        name = self.key(path)[0]
        return name if name and path.startswith(self.prefix(Service(name))) else None

    def check_lock(self, name: str) -> None:
        """Raise `ConfigError` if the keys of a lock with this name would look like instances."""
        path = f"{name}/{'f' * 16}"
        service = self.service_of(path)
        if service and self._read is _plain and not _is_contender(self.key(path)[1]):
            raise ConfigError(
                f"the holder of a lock called {name!r} would be taken for an instance of the"
                f" service {service!r}: give it a name outside {self.root!r}"
            )

    def services(self, paths: Iterable[str]) -> Iterator[str]:
        """The names of the services that these sorted paths belong to, each once."""
        return iter({name: None for name, _ in self._grouped((path, b"") for path in paths)})

    def inspect(self, rows: Iterable[Row]) -> Iterator[Inspection]:
        """An `Inspection` of each row that belongs to a service. Rows must be sorted by path."""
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
        read = self._custom if self._settings.decode else self._read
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
            # Most rows belong to the same service as the row before.
            if prefix is None or self.may_nest or not row[0].startswith(prefix):
                name = self.service_of(row[0])
                prefix = self.prefix(Service(name)) if name else None
            return name

        return ((found, group) for found, group in itertools.groupby(rows, service) if found)

    def _custom(self, name: str, id: str, value: bytes, max_depth: int) -> Instance | Malformed:
        assert self._settings.decode
        try:
            with may_write():
                custom = self._settings.decode(name, id, value)
        except Exception as error:
            return Malformed(f"decode= raised {type(error).__name__}: {error}"[:200])
        if custom is None:
            return self._read(name, id, value, max_depth)
        return custom if isinstance(custom, Instance) else Malformed("decode= gave no Instance")


def _plain(name: str, id: str, value: bytes, max_depth: int) -> Instance | Malformed:
    """Decode a value, unless its key is a lock's or an election's, whose value may look valid.

    A lock's value is `<host>:<pid>`, and a candidate's name may well be an address.
    """
    if "/" in id and _is_contender(id) and b'"Addr"' not in value:
        return _A_LOCK
    return decode_instance(name, id, value, max_depth)


def _escaped(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F")


def _checked_root(root: str) -> str:
    """Refuse an odd root. Tidying it instead would cut this client off from others that use it."""
    if re.search(r"//|(^|/)(\.\.?|None)/|[\\*#{}]", root):
        raise ConfigError(
            f"root={root.removesuffix('/')!r} is probably a mistake: it has one of \\*#{{}}, or"
            " nothing, '.', '..' or 'None' between slashes. Write it as in /prod/services."
        )
    return root


def _parse_template(template: str) -> tuple[str, str]:
    """Return the parts of a key template before the name, and between the name and the id."""
    root, name, infix = template.removesuffix("{id}").partition("{name}")
    if not name or set(root + infix) & set("{}"):
        raise ConfigError(
            f"layout={template} must be one of {', '.join(Layout.STYLES)}, or a template such as"
            " /apps/{name}/nodes/{id}"
        )
    # Without a separator, the service `api` would also get the keys of `api2`.
    if not infix or (infix[-1].isalnum() and not template.endswith("{id}")):
        infix += "/"
    return root, infix
