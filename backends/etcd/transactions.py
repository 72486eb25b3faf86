"""Reading one key, and writing several in a transaction."""

import contextlib
from collections.abc import Mapping
from typing import Any

from discovery import DiscoveryError, OutcomeUnknown
from discovery.backend import Entry, Holder, Refused

from . import locks
from .channel import Channel
from .keys import to_bytes
from .messages import etcdrpc


def get(channel: Channel, key: str) -> Entry | None:
    request = etcdrpc.RangeRequest(key=to_bytes(key))
    rows = channel.call("KV/Range", request, f"read permission on the key {key!r}").kvs
    return Entry(key, rows[0].value, rows[0].mod_revision) if rows else None


def commit(
    channel: Channel,
    values: Mapping[str, bytes | None],
    versions: Mapping[str, int],
    lock: tuple[str, Holder] | None,
) -> bool:
    checks = [
        {"key": to_bytes(key), "target": "MOD", "mod_revision": version}
        for key, version in versions.items()
    ]
    if lock:  # the holder's key stays first in line, so it is enough that the key still exists
        key = locks.key_of(lock[0], lock[1].session)
        checks.append({"key": key, "target": "CREATE", "create_revision": lock[1].token})
    writes = [_write(key, value, bool(versions.get(key))) for key, value in values.items()]
    request = etcdrpc.TxnRequest(compare=checks, success=writes)
    try:
        return bool(channel.call("KV/Txn", request, "readwrite permission on the keys").succeeded)
    except Refused as error:
        # The transaction that crosses the quota is applied, and still gets this error.
        if "space exceeded" not in str(error) or _are_unchanged(channel, versions):
            raise
        raise OutcomeUnknown(f"the write may or may not have been applied: {error}") from None


def _are_unchanged(channel: Channel, versions: Mapping[str, int]) -> bool:
    """Whether `versions` is not empty, and a read confirms that each key still has its version."""
    with contextlib.suppress(DiscoveryError):
        found = {key: (get(channel, key) or Entry(key, None)).version for key in versions}
        return bool(found) and found == versions
    return False


def _write(key: str, value: bytes | None, keeps_lease: bool) -> dict[str, Any]:
    if value is None:
        return {"request_delete_range": {"key": to_bytes(key)}}
    return {"request_put": {"key": to_bytes(key), "value": value, "ignore_lease": keeps_lease}}
