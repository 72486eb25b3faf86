"""Encoding and decoding HTTP/2 frames with `h2`, without any I/O.

GOAWAY and DATA frames are handled here and never reach `h2`. After a GOAWAY, `h2` would refuse the
replies that a server still sends. DATA carries every watch event, and is quicker to parse here.
"""

import functools
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import hpack
from h2.settings import SettingCodes, Settings
from hpack.hpack import encode_integer
from hyperframe.frame import DataFrame, GoAwayFrame, WindowUpdateFrame

from .errors import Garbled

Headers = tuple[tuple[bytes, bytes], ...]

STREAM_WINDOW = 2**20  # the most bytes that are buffered for a caller that does not read
CONNECTION_WINDOW = 2**30
MAX_FRAME = 2**14  # HTTP/2's default
MAX_HEADERS = 2**16
_FIRST_WINDOW = 2**16 - 1
_HEADER = struct.Struct(">IBI")  # the length and the type, the flags, and the stream
_END_STREAM, _PADDED = 0x1, 0x8
_STREAM_ID = 2**31 - 1


class Data(NamedTuple):
    stream_id: int
    data: bytes
    size: int
    """The bytes that the frame uses of the stream's flow-control window, including padding."""
    is_last: bool


class GoAway(NamedTuple):
    last_stream_id: int


Event = Data | GoAway | h2.events.Event


class _Protocol(h2.connection.H2Connection):
    MAX_CLOSED_STREAMS = 1024  # by default it remembers 65,536


class _Encoder(hpack.Encoder):
    """Encodes headers as literals. hpack's own encoder would log each one, including the token."""

    def encode(self, headers: Iterable[Any], huffman: bool = True) -> bytes:
        resized = super().encode([]) if self.header_table.resized else b""
        return resized + b"".join(b"\0" + _string(name) + _string(value) for name, value in headers)


def _string(text: bytes) -> bytes:
    return _length(len(text)) + text


@functools.lru_cache(maxsize=256)
def _length(length: int) -> bytes:
    return bytes(encode_integer(length, 7))


class Framing:
    """One connection's protocol state. To send, call `h2` and then write out `output()`."""

    def __init__(self) -> None:
        config = h2.config.H2Configuration(
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            validate_inbound_headers=False,
            normalize_inbound_headers=False,
        )
        self.h2: h2.connection.H2Connection = _Protocol(config)
        self.h2.encoder = _Encoder()
        self.h2.local_settings = Settings(
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADERS,
            }
        )
        self.h2.initiate_connection()
        self._partial = b""
        self._updates = bytearray()
        self._received = 0
        self.refill(0, CONNECTION_WINDOW - _FIRST_WINDOW)

    def output(self) -> bytes:
        data = self.h2.data_to_send() + self._updates
        self._updates.clear()
        return data

    def refill(self, stream_id: int, size: int) -> None:
        self._updates += WindowUpdateFrame(stream_id, size).serialize()

    def receive(self, data: bytes) -> Iterator[Event]:
        """Take in received bytes, and yield the events of all complete frames. Raises `Garbled`."""
        data, start = self._partial + data, 0
        while len(data) - start >= _HEADER.size:
            first, flags, stream_id = _HEADER.unpack_from(data, start)
            length, kind = first >> 8, first & 0xFF
            if length > MAX_FRAME:
                raise Garbled("is not HTTP/2")
            if (end := start + _HEADER.size + length) > len(data):
                break
            if kind == DataFrame.type:
                yield self._data(stream_id & _STREAM_ID, flags, data[end - length : end])
            elif kind == GoAwayFrame.type:
                yield GoAway(_last_stream_id(data[end - length : end]))
            else:
                yield from self._by_h2(data[start:end])
            start = end
        self._partial = data[start:]

    def _data(self, stream_id: int, flags: int, payload: bytes) -> Data:
        # The connection's window is refilled on receipt, so one blocked listener stalls no other.
        size = len(payload)
        self._received += size
        if self._received > CONNECTION_WINDOW // 2:
            self.refill(0, self._received)
            self._received = 0
        if flags & _PADDED:
            if not payload or payload[0] >= size:
                raise Garbled("is not valid HTTP/2")
            payload = payload[1 : size - payload[0]]
        return Data(stream_id, payload, size, bool(flags & _END_STREAM))

    def _by_h2(self, frame: bytes) -> list[h2.events.Event]:
        try:
            return self.h2.receive_data(frame)
        except h2.exceptions.H2Error:
            raise Garbled("is not valid HTTP/2") from None


def _last_stream_id(payload: bytes) -> int:
    if len(payload) < 8:
        raise Garbled("is not valid HTTP/2")
    return int.from_bytes(payload[:4], "big") & _STREAM_ID
