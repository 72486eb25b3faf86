"""The body of a reply, as it arrives."""

import mmap
import zlib

from .errors import Garbled, TooLong

CHUNK = 2**16
MAX_ON_HEAP = 2**18
_GZIP = 16 + zlib.MAX_WBITS


class Body:
    """Collects a reply's body, and decompresses it if necessary.

    A long body is kept in mapped memory, which the system gets back when the reply is dropped. On
    the heap, the allocator would keep that memory, which is more than a watch's snapshot takes.
    """

    def __init__(self, max_bytes: int, *, is_gzip: bool) -> None:
        self.size = 0
        self._received = 0
        self._max_bytes = max_bytes
        self._gzip = zlib.decompressobj(_GZIP) if is_gzip else None
        self._space: bytearray | mmap.mmap = bytearray()

    def append(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > self._max_bytes:
            raise TooLong(self._max_bytes)
        if self._gzip is None:
            self._store(data)
            return
        try:
            while part := self._gzip.decompress(data, CHUNK):
                self._store(part)
                data = self._gzip.unconsumed_tail
        except zlib.error:
            raise Garbled("is not valid gzip") from None

    def finish(self) -> memoryview:
        if self._gzip and self._received and not self._gzip.eof:
            raise Garbled("is truncated")
        return memoryview(self._space)[: self.size]

    def _store(self, data: bytes) -> None:
        end = self.size + len(data)
        if end > self._max_bytes:
            raise TooLong(self._max_bytes)
        if end > max(len(self._space), MAX_ON_HEAP):  # pages that stay unused cost nothing
            larger = mmap.mmap(-1, min(4 * end, self._max_bytes), access=mmap.ACCESS_COPY)
            larger.write(memoryview(self._space)[: self.size])
            self._space = larger
        self._space[self.size : end] = data
        self.size = end
