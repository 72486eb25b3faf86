"""Locks that are compatible with `consul lock`: a session acquires the key `<name>/.lock`."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from discovery.backend import Batch, Holder, LockView, Prefix, Refused, SessionExpired

from ..transport.http1 import Reply
from .api import Api, Request
from .kv import Pair, has_passed, lock_key, read, transaction

FLAGS = 0x2DDCCBC058A50C18  # `consul lock` refuses a key that has other flags
# Seconds between attempts during a lock delay. Its end changes no key, so a waiter has to poll, but
# slowly, because the leader logs each early attempt.
DELAY_POLL = 1.0
LOCKS_PER_TXN = 32  # each takes two of the 64 operations


class _Result(msgspec.Struct):
    pair: Pair = msgspec.field(name="KV")


class _Outcome(msgspec.Struct, rename="pascal"):
    results: list[_Result] | None = None


class KeyQuery:
    """The query that waits on a lock's key. Unlike a prefix query, it needs rights on no other."""

    def __init__(self, api: Api, key: str) -> None:
        self.api = api
        self.young_at = -math.inf  # no short waits at first: each ends by the waiter's deadline
        self._key = key

    def full(self, *params: tuple[str, object]) -> Request:
        return Request("GET", f"/v1/kv/{self._key}", _right(self._key), params)

    def batch(self, reply: Reply, *, consistent: bool) -> Batch:
        return Batch(self.api.index(reply), [])  # a waiter only needs to wake


def view(api: Api, name: str) -> LockView:
    return _read(api, name)[1]


def contend(api: Api, name: str, value: bytes, session: str) -> LockView:
    pair, seen = _read(api, name)
    if seen.holder:
        return seen
    if pair and pair.flags != FLAGS:
        raise Refused(f"the key {lock_key(name)!r} exists and is not a lock: choose another name")
    # Unlike a plain acquire, a transaction gives the index, which is the fencing token.
    lock = {
        "Key": lock_key(name),
        "Verb": "lock",
        "Session": session,
        "Flags": FLAGS,
        "Value": value,
    }
    request = _transaction(api, [lock])
    (reply,) = api.send_all([request])
    if not has_passed(api, reply, request):
        if b"invalid session" in reply.body:
            raise SessionExpired(f"{api.name} has no session {session}")
        # If another session has just won the lock, the key has changed, so the wait ends at once.
        return seen._replace(retry_after=DELAY_POLL)
    if not (results := api.decode(reply, _Outcome).results):
        raise api.bad_reply(reply, "the transaction has no result")
    index = results[0].pair.modify_index
    return seen._replace(holder=Holder(session, index, value), revision=index)


def leave(api: Api, name: str, session: str) -> bool:
    """Release the lock, and say whether the session held it. This starts no lock delay."""
    # Ending the session while it holds the lock would start one.
    request = _leaving(api, [(name, session)])
    return has_passed(api, api.send_all([request])[0], request)


def leave_all(api: Api, claims: Sequence[tuple[str, str]]) -> None:
    """Release the locks in transactions, each of which is a single write for the servers."""
    # A transaction fails as a whole if one lock was lost. Its locks are then released one by one.
    groups = [claims[at : at + LOCKS_PER_TXN] for at in range(0, len(claims), LOCKS_PER_TXN)]
    while groups:
        replies = api.send_all([_leaving(api, group) for group in groups])
        pairs = zip(groups, replies, strict=True)
        failed = [group for group, reply in pairs if reply.code != 200 and len(group) > 1]
        groups = [[claim] for group in failed for claim in group]


def _right(key: str) -> str:
    return f"key:write on the prefix {key.removesuffix('.lock')!r}, or on the key {key!r}"


def _read(api: Api, name: str) -> tuple[Pair | None, LockView]:
    key = lock_key(name)
    pair, index = read(api, key, _right(key))
    holder = None
    if pair and pair.session:
        holder = Holder(pair.session, pair.modify_index, pair.value or b"")
    return pair, LockView(holder, index, Prefix(key), Prefix(key))


def _leaving(api: Api, claims: Sequence[tuple[str, str]]) -> Request:
    operations = []
    for name, session in claims:
        operations.append({"Key": lock_key(name), "Verb": "check-session", "Session": session})
        operations.append({"Key": lock_key(name), "Verb": "delete"})
    return _transaction(api, operations)


def _transaction(api: Api, operations: Sequence[dict[str, Any]]) -> Request:
    return transaction(api, operations, _right(operations[0]["Key"]))
