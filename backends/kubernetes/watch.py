"""A watch request, whose events come as lines of JSON."""

import abc
import collections
import math
import threading
import time
from collections.abc import Iterator

import msgspec

from discovery.backend import Batch, Stream, Unavailable

from ..transport.errors import Aborted, TooLong
from ..transport.http1 import Http1Connection, Message, Reply
from .api import Api, Request, Status

MIN_LIFE = 0.5  # a server ends a watch from time to time, but one that does so at once is faulty


class Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Watch(Stream):
    def __init__(self, api: Api, request: Request) -> None:
        self._api = api
        self._request = request._replace(params={**request.params, "watch": "true"})
        self._connection: Http1Connection | None = None
        self._lines: collections.deque[bytes] = collections.deque()
        self._unfinished = bytearray()
        self._began_at, self._ends_at, self._busy_until = math.inf, math.inf, -math.inf
        self._closed = threading.Event()

    @abc.abstractmethod
    def batches(self) -> Iterator[Batch]:
        """What the events mean."""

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

    def next_event(self, until: float) -> Event | None:
        """None at the time `until`, or if the server has ended the watch."""
        while not self._lines:
            if not self._receive(until):
                return None
        event = self._api.decode(self._lines.popleft(), Event)
        if event.type == "ERROR":  # such as 410, after the reply has begun with 200
            raise self._api.refusal(self._api.decode(event.object, Status), self._request.resource)
        return event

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
            self._lines.append(bytes(self._unfinished + end))
            self._unfinished.clear()
        self._unfinished += rest
        self._busy_until = time.monotonic() + settings.timeout if rest else -math.inf
        return True

    def _let_go(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
            self._api.pool.give_back(connection)
