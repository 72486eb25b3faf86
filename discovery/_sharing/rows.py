"""A watch's entries on their way from the relay to a worker."""

from collections.abc import Iterable
from typing import Any

import attrs
import msgspec

from .._formats import Malformed
from .._model import Entry, Instance, Member, decoded_instance, paced
from .protocol import InstanceRow, MalformedRow, MemberRow, Rows, Value, frame, to_bytes, to_text

FRAME_BYTES = 128 * 2**10  # a frame ends with the row that takes it past this


def encode_rows(service: str, items: Iterable[tuple[str, Any]]) -> list[bytes]:
    """Encode keys and values as frames of `Rows`. A value of None means a removal."""
    frames: list[bytes] = []
    rows: list[Any] = []
    size = 0
    for key, value in paced(items):
        row = msgspec.msgpack.encode((to_bytes(key), _to_row(service, key, value)))
        rows.append(msgspec.Raw(row))
        if (size := size + len(row)) >= FRAME_BYTES:
            frames.append(frame(Rows(rows)))
            rows, size = [], 0
    return [*frames, frame(Rows(rows))] if rows else frames


def decode_rows(service: str, message: Rows) -> Iterable[Entry]:
    for data, row in paced(message.rows):
        key = to_text(data)
        yield Entry(key, _from_row(service, key, row))


def _to_row(service: str, key: str, value: Instance | Member | Malformed | bytes | None) -> Value:
    if isinstance(value, Instance):
        name = None if value.name == service else to_bytes(value.name)
        id = None if value.id == key else to_bytes(value.id)
        fields = value.tags, dict(value.meta), value.weight, value.draining, dict(value.ports)
        return InstanceRow(name, id, value.host, value.port, *fields)
    if isinstance(value, Member):
        return MemberRow(**attrs.asdict(value))
    if isinstance(value, Malformed):
        return MalformedRow(to_bytes(value.reason))
    return value


def _from_row(service: str, key: str, row: Value) -> object:
    if isinstance(row, InstanceRow):
        name = service if row.name is None else to_text(row.name)
        id = key if row.id is None else to_text(row.id)
        return decoded_instance(
            name, row.host, row.port, id, row.tags, row.meta, row.weight, row.draining, row.ports
        )
    if isinstance(row, MemberRow):
        return Member(**msgspec.structs.asdict(row))
    if isinstance(row, MalformedRow):
        return Malformed(to_text(row.reason))
    return row
