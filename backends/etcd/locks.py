"""Locks that are compatible with `etcdctl lock` and `etcdctl elect`.

Each contender puts the key `<name>/<lease>` on its lease. The oldest key holds the lock.
"""

from typing import Any

from discovery.backend import Holder, LockView, Refused

from .channel import Channel
from .keys import key_range, to_bytes
from .messages import etcdrpc

MAX_KEYS = 10_000


def view(channel: Channel, name: str, session: str | None) -> LockView:
    reply = channel.call("KV/Range", _contenders(name), _right(name))
    return _view(name, reply, reply.header.revision, session)


def contend(channel: Channel, name: str, value: bytes, session: str) -> LockView:
    key, read = key_of(name, session), {"request_range": _contenders(name)}
    request = etcdrpc.TxnRequest(
        compare=[{"key": key, "target": "CREATE", "result": "EQUAL", "create_revision": 0}],
        success=[{"request_put": {"key": key, "value": value, "lease": int(session, 16)}}, read],
        failure=[read],
    )
    reply = channel.call("KV/Txn", request, _right(name))
    return _view(name, reply.responses[-1].response_range, reply.header.revision, session)


def leave(channel: Channel, name: str, session: str) -> bool:
    request = etcdrpc.DeleteRangeRequest(key=key_of(name, session))
    return bool(channel.call("KV/DeleteRange", request, _right(name)).deleted)


def key_of(name: str, session: str) -> bytes:
    return to_bytes(f"{name}/{session}")


def _right(name: str) -> str:
    return f"readwrite permission on the prefix {name + '/'!r}"


def _contenders(name: str) -> Any:
    start, end = key_range(f"{name}/")
    return etcdrpc.RangeRequest(key=start, range_end=end, limit=MAX_KEYS)


def _view(name: str, reply: Any, revision: int, session: str | None) -> LockView:
    """Build the lock's view from the keys under its name."""
    # Keys of another form, such as those of the lock `<name>/nightly`, are not contenders.
    if reply.more:
        raise Refused(f"there are over {MAX_KEYS} keys under {name!r}: give the lock another name")
    contenders = (
        Holder(f"{kv.lease:x}", kv.create_revision, kv.value)
        for kv in reply.kvs
        if kv.key == key_of(name, f"{kv.lease:x}") and kv.lease
    )
    return LockView.of_queue(name, contenders, session, revision)
