"""Keeping a stream of requests, so that another instance can be given it from the start."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MAX_BYTES = 2**18  # beyond the first message
OVERHEAD = 64  # counted for each message, so that empty ones are bounded too


class Replay:
    """gRPC reads a request iterator on a thread of its own, even before there is a connection.

    The thread of a try that has failed may still be waiting for the next request. What it gets is
    kept for the next try. Requests are kept as bytes, since an application may reuse one object.
    """

    def __init__(self, requests: Iterable[Any], serialize: Callable[[Any], bytes] | None) -> None:
        self._source = iter(requests)
        self._serialize = serialize
        self._pulling = threading.Lock()
        self._lock = threading.Lock()
        self._kept: list[bytes] = []
        self._bytes = 0
        self._overflowed = False
        self._error: Exception | None = None
        self._reader = 0

    def rewind(self) -> bool:
        """End the current reader, unless requests have been dropped. Say whether it has been."""
        with self._lock:
            self._reader += not self._overflowed
            return not self._overflowed

    def reader(self) -> Iterator[bytes]:
        return self._read(self._reader)

    def _read(self, reader: int) -> Iterator[bytes]:
        position = 0
        while reader == self._reader:
            if position == len(self._kept) and not self._pull(position):
                return
            with self._lock:
                if reader != self._reader:
                    return
                data, position = self._kept[position], position + 1
                if self._bytes > MAX_BYTES and position == len(self._kept):
                    self._kept, self._overflowed, position = [], True, 0
            yield data

    def _pull(self, position: int) -> bool:
        with self._pulling:
            if position < len(self._kept):  # an earlier reader has got it meanwhile
                return True
            if self._error:  # ending quietly would pass off a broken stream as whole
                raise self._error
            try:
                request = next(self._source)
                data = self._serialize(request) if self._serialize else request
            except StopIteration:
                return False
            except Exception as error:
                self._error = error
                raise
            with self._lock:
                self._bytes += len(data) + OVERHEAD if self._kept else 0
                self._kept.append(data)
            return True
