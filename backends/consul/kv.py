"""Reading one key, and writing several in a transaction."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from discovery.backend import Entry, Holder, Refused

from ..transport.http1 import Reply
from . import limits
from .api import CONSISTENT, Api, Request


class Pair(msgspec.Struct, rename="pascal"):
    key: str
    modify_index: int
    flags: int = 0
    session: str | None = None
    value: bytes | None = None


class _Error(msgspec.Struct, rename="pascal"):
    op_index: int
    what: str


class _Failure(msgspec.Struct, rename="pascal"):
    errors: list[_Error]


def lock_key(name: str) -> str:
    return f"{name}/.lock"


def read(api: Api, key: str, right: str) -> tuple[Pair | None, int]:
    """Read one key and the index from a quorum. Unlike a listing, this raises if it is denied."""
    reply = api.request("GET", f"/v1/kv/{key}", [CONSISTENT, *api.datacenter], right=right)
    index, pairs = api.index(reply), [] if reply.code == 404 else api.decode(reply, list[Pair])
    return next((each for each in pairs if each.key == key), None), index


def get(api: Api, key: str) -> Entry | None:
    limits.check_path(key, "key")
    pair, _ = read(api, key, f"key:read on {key!r}")
    return Entry(key, pair.value or b"", pair.modify_index) if pair else None


def commit(
    api: Api,
    values: Mapping[str, bytes | None],
    versions: Mapping[str, int],
    lock: tuple[str, Holder] | None,
) -> bool:
    checks: list[dict[str, Any]] = [
        {"Key": key, "Verb": "check-index" if index else "check-not-exists", "Index": index}
        for key, index in versions.items()
    ]
    if lock:  # check the index too, since the session may have left the lock and taken it again
        key, holder = lock_key(lock[0]), lock[1]
        checks.append({"Key": key, "Verb": "check-session", "Session": holder.session})
        checks.append({"Key": key, "Verb": "check-index", "Index": holder.token})
    writes = []
    for key, value in values.items():
        limits.check_path(key, "key")
        # An updated key keeps its flags. If they change after this read, the index check fails.
        pair = read(api, key, f"key:read on {key!r}")[0] if versions.get(key) else None
        verb, flags = "delete" if value is None else "set", pair.flags if pair else 0
        writes.append({"Key": key, "Verb": verb, "Value": value, "Flags": flags})
    request = transaction(api, [*checks, *writes], "key:write on each of the keys")
    if has_passed(api, reply := api.send_all([request])[0], request):
        return True
    first = min(api.decode(reply, _Failure).errors, key=lambda error: error.op_index)
    if first.op_index < len(checks):
        return False
    raise Refused(f"{api.name} has written nothing: {first.what[:200]}")


def transaction(api: Api, operations: Sequence[dict[str, Any]], right: str) -> Request:
    body = msgspec.json.encode([{"KV": {**api.tenancy, **each}} for each in operations])
    return Request("PUT", "/v1/txn", right, api.datacenter, body, expected=(200, 409))


def has_passed(api: Api, reply: Reply, request: Request) -> bool:
    if reply.code == 409 and b"Permission denied" in reply.body:
        raise api.refusal(reply, request.right)
    return reply.code == 200
