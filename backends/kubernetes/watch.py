"""A watch request, whose events come as lines of JSON."""

import abc
import collections
import math
import threading
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from discovery.backend import Batch, Stream, Unavailable

from ..transport.errors import Aborted, TooLong
from ..transport.http1 import Http1Connection, Message, Reply
from .api import Api, Request, Status

MIN_LIFE = 0.5  # seconds. Servers end watches routinely, but ending one sooner is a fault.

T = TypeVar("T")


class Event(msgspec.Struct, Generic[T]):
    type: str
    object: T


class Watch(Stream, Generic[T]):
    def __init__(self, api: Api, request: Request, kind: type[Event[T]]) -> None:
        self._api = api
        self._kind = kind
        self._request = request._replace(params={**request.params, "watch": "true"})
        self._connection: Http1Connection | None = None
        self._lines: collections.deque[bytearray] = collections.deque()
        self._unfinished = bytearray()
        self._began_at, self._ends_at, self._busy_until = math.inf, math.inf, -math.inf
        self._closed = threading.Event()

    @abc.abstractmethod
    def batches(self) -> Iterator[Batch]:
        """Turn the watch's events into batches."""

    def __iter__(self) -> Iterator[Batch]:
        try:
            self._api.send_all([self._request], self._begin)
            yield from self.batches()
        finally:
            self._let_go()

    def end_within(self, seconds: float) -> bool:
        self._ends_at = time.monotonic() + seconds
        return True

    def is_receiving(self) -> bool:
        return time.monotonic() < self._busy_until

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            connection.interrupt()

    def next_event(self, until: float) -> Event[T] | None:
        """Return the next event, or None once `until` has passed or the server ends the watch."""
        while not self._lines:
            if not self._receive(until):
                return None
        line = self._lines.popleft()
        try:
            return self._api.decode(line, self._kind)
        except Unavailable:  # an error, such as 410, comes as an event with another kind of object
            status = self._api.decode(line, Event[Status]).object
            raise self._api.refusal(status, self._request.resource) from None

    def _begin(self, messages: list[Message], timeout: float) -> list[Reply]:
        self._let_go()
        connection = self._connection = self._api.pool.hold()
        if self._closed.is_set():
            raise Aborted
        self._began_at = time.monotonic()
        return [connection.begin(messages[0], timeout)]

    def _receive(self, until: float) -> bool:
        if self._connection is None:
            return False
        settings = self._api.settings
        with self._api.translating():
            part = self._connection.read_part(until - time.monotonic())
            if len(self._unfinished) > settings.max_bytes:
                raise TooLong(settings.max_bytes)
        if part == b"":
            self._let_go()
            if time.monotonic() < self._began_at + MIN_LIFE:
                raise Unavailable(f"{self._api.name} ended a watch at once. Check any proxy.")
        if not part:
            return False
        *ends, rest = part.split(b"\n")
        for end in ends:
            self._lines.append(self._unfinished + end)
            self._unfinished.clear()
        self._unfinished += rest
        self._busy_until = time.monotonic() + settings.timeout if rest else -math.inf
        return True

    def _let_go(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
            self._api.pool.give_back(connection)
