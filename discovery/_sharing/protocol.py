"""What workers and a relay say to each other: MessagePack frames, each after its length.

A connection's first message says what it is for:

    Hello      -> Welcome, and then Reports for ever. Each client keeps one.
    Subscribe  -> Report, and then Rows..., Commit for each change. Each watch keeps one.
    Inspect    -> Description.

A relay that cannot serve a worker answers with Declined instead.

Times are on the relay's clock, and say when something happened, never when it was sent.
"""

import struct
from collections.abc import Iterator
from typing import Generic, Literal, TypeVar

import attrs
import msgspec

from .._config import Settings
from .._connection import IdentityGuard
from .._model import (
    AccessDenied,
    ConfigError,
    DiscoveryError,
    Diverged,
    HistoryGone,
    Members,
    Overloaded,
    Prefix,
    Refused,
    Service,
    Target,
    Unavailable,
)

VERSION = 2  # part of the socket's name, so that two versions never meet
MAX_REQUEST = 2 * 2**20
MAX_REPLY = 64 * 2**20

_LENGTH = struct.Struct("!I")
_ERRORS = (  # subclasses come first
    Overloaded,
    Unavailable,
    Diverged,
    HistoryGone,
    AccessDenied,
    Refused,
    ConfigError,
    DiscoveryError,
)

M = TypeVar("M")


class ProtocolError(OSError):
    """The other end said something that makes no sense, so the connection must end."""


class Unwelcome(OSError):
    """The relay is running but cannot serve this worker, so asking again soon is of no use."""


def to_bytes(text: str) -> bytes:
    """Encode text as bytes, keeping the lone surrogates of keys that are not UTF-8.

    MessagePack's strings cannot hold those.
    """
    return text.encode(errors="surrogatepass")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Message(Part, frozen=True, tag=True):
    pass


class Subject(Part, frozen=True):
    kind: Literal["service", "prefix", "members"]
    name: bytes

    @classmethod
    def of(cls, target: Target | Members) -> "Subject":
        return cls(target.kind, to_bytes("".join(attrs.astuple(target))))  # type: ignore[arg-type]

    @property
    def target(self) -> Target | Members:
        if self.kind == "members":
            return Members()
        return (Service if self.kind == "service" else Prefix)(to_text(self.name))


class Terms(Part, frozen=True):
    """The settings that shape a watch. Only clients that agree on them share one."""

    ttl: float
    audit_interval: float
    max_record_bytes: int
    max_record_depth: int
    max_entries: int
    max_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> "Terms":
        return cls(*(min(getattr(settings, name), 2**62) for name in cls.__struct_fields__))


class Problem(Part, frozen=True):
    kind: str
    message: bytes

    @classmethod
    def of(cls, error: DiscoveryError | None) -> "Problem | None":
        if error is None:
            return None
        kind = next(each for each in _ERRORS if isinstance(error, each))
        return cls(kind.__name__, to_bytes(str(error)))

    @property
    def error(self) -> DiscoveryError:
        kind = next((each for each in _ERRORS if each.__name__ == self.kind), DiscoveryError)
        return kind(to_text(self.message))


class Identity(Part, frozen=True):
    """The registry that a client follows, and the endpoints that are known to belong to it."""

    registry: list[str]
    endpoints: list[str]

    @classmethod
    def of(cls, guard: IdentityGuard) -> "Identity":
        return cls(sorted(guard.registry), [str(each) for each in guard.ours])


# From a worker


class Hello(Message, frozen=True):
    pid: int
    terms: Terms
    identity: Identity
    access: bytes
    """A digest of the worker's credential files. The relay may see other files at those paths."""


class AskTime(Message, frozen=True):
    asked: float


class Subscribe(Message, frozen=True):
    hub: int
    subject: Subject
    max_age: float
    """The greatest age of the first state sent. An older one could take the worker back in time."""


class Inspect(Message, frozen=True):
    pass


# From the relay


class Welcome(Message, frozen=True):
    at: float
    hub: int
    pid: int
    log: bytes | None


class Declined(Message, frozen=True):
    reason: str


class Time(Message, frozen=True):
    asked: float
    at: float


class Report(Message, frozen=True):
    """How one watch was doing at the time `at`. `proven_at` applies only to the state `version`."""

    subject: Subject
    at: float
    version: int
    proven_at: float
    problem: Problem | None
    failed_at: float
    revision: int
    endpoint: str | None
    recoveries: tuple[int, int, int]
    """Resumes, resyncs and repairs."""


class Reports(Message, frozen=True):
    """The full status of the relay's watches, so a worker that misses one message loses nothing."""

    answered_at: float
    problem: Problem | None
    identity: Identity
    watches: list[Report]


class InstanceRow(Part, frozen=True, tag=0):
    """An instance. `name` is None if it is the service's, and `id` is None if it is the key."""

    name: bytes | None
    id: bytes | None
    host: str
    port: int
    tags: tuple[str, ...]
    meta: dict[str, str]
    weight: int
    draining: bool
    ports: dict[str, int]


class MemberRow(Part, frozen=True, tag=1):
    id: str
    name: str
    urls: tuple[str, ...]
    is_leader: bool | None
    healthy: bool | None
    peer_urls: tuple[str, ...]


class MalformedRow(Part, frozen=True, tag=2):
    reason: bytes


Value = InstanceRow | MemberRow | MalformedRow | bytes | None


class Rows(Message, frozen=True):
    rows: list[tuple[bytes, Value]]


class Commit(Message, frozen=True):
    """Ends a change: the rows since the last commit, which are the whole state if `complete`."""

    complete: bool
    mergeable: bool
    """Whether the registry reports states and not events, so that a worker may skip some."""
    revision: int
    report: Report


class FeedDescription(Part, frozen=True):
    report: Report
    ttl: float
    workers: int
    entries: int | None
    """None before the first sync."""
    skipped: int


class Description(Message, frozen=True):
    at: float
    pid: int
    registry: bytes
    log: bytes | None
    """None for a relay in the foreground."""
    workers: list[int]
    feeds: list[FeedDescription]


Request = Hello | AskTime | Subscribe | Inspect
Reply = Welcome | Declined | Time | Report | Reports | Rows | Commit | Description
REQUESTS: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)
REPLIES: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameReader(Generic[M]):
    """Turns a connection's bytes into messages. It refuses a long frame by its length alone."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[M]", limit: int) -> None:
        self._decode = decoder.decode
        self._limit = limit
        self._buffer = bytearray()

    @property
    def has_more(self) -> bool:
        return bool(self._buffer)

    def read(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._limit:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {self._limit}")
            if len(buffer) < (end := _LENGTH.size + length):
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            try:
                message = self._decode(body)
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise ProtocolError("a frame cannot be read") from None
            yield message
