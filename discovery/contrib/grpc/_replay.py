"""Keeping a stream of requests, so that another instance can be given it from the start."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MAX_BYTES = 2**18  # the most that is kept for a retry, not counting the first message
OVERHEAD = 64  # counted for each message, so that empty ones are bounded too


class Replay:
    """Reads the application's requests once, and gives each try an iterator over all of them.

    gRPC reads a request iterator on a thread of its own, even before there is a connection. The
    thread of a try that has failed may still be waiting for the next request, so what it gets is
    kept for the next try. Requests are kept as bytes, since an application may reuse one object.
    """

    def __init__(self, requests: Iterable[Any], serialize: Callable[[Any], bytes] | None) -> None:
        self._source: Any = requests if hasattr(requests, "__next__") else iter(requests)
        self._serialize = serialize
        self._changed = threading.Condition()
        self._kept: list[bytes] = []
        self._bytes = 0
        self._pulling = self._overflowed = False
        self._end: Exception | None = None
        self._reader = 0

    def rewind(self) -> bool:
        """End the current reader for a retry. Return False instead if requests were dropped."""
        with self._changed:
            if not self._overflowed:
                self._reader += 1
            self._changed.notify_all()
            return not self._overflowed

    def reader(self) -> Iterator[bytes]:
        return self._read(self._reader)

    def _read(self, reader: int) -> Iterator[bytes]:
        position = 0
        while True:
            data = None
            with self._changed:
                while self._pulling and position == len(self._kept) and reader == self._reader:
                    self._changed.wait()
                if reader != self._reader:
                    return
                if position < len(self._kept):
                    data, position = self._kept[position], position + 1
                    if self._bytes > MAX_BYTES and position == len(self._kept):
                        self._kept, self._overflowed, position = [], True, 0
                elif isinstance(self._end, StopIteration):
                    return
                elif self._end:  # ending quietly would pass off a broken stream as whole
                    raise self._end
                else:
                    self._pulling = True
            if data is None:
                self._pull()
            else:
                yield data

    def _pull(self) -> None:
        data, end = b"", None
        try:
            request = next(self._source)
            data = self._serialize(request) if self._serialize else request
            size = len(data) + OVERHEAD
        except Exception as error:
            end = error
        with self._changed:
            if end is None:
                self._bytes += size if self._kept else 0
                self._kept.append(data)
            self._pulling, self._end = False, end
            self._changed.notify_all()
