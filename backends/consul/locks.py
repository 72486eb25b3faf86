"""Locks as `consul lock` has them: a session acquires the key `<name>/.lock`."""

from typing import Any

import msgspec

from discovery.backend import Holder, LockView, Prefix, Refused, SessionExpired

from . import rights
from .api import CONSISTENT, Api, Request
from .wire import Reply

FLAGS = 0x2DDCCBC058A50C18  # `consul lock` refuses a key that has other flags
DELAY_POLL = 1.0  # the end of a lock delay changes no key, and the leader logs each early try


class _Pair(msgspec.Struct, rename="pascal"):
    key: str
    modify_index: int
    flags: int = 0
    session: str | None = None
    value: bytes | None = None


class _Result(msgspec.Struct):
    pair: _Pair = msgspec.field(name="KV")


class _Outcome(msgspec.Struct, rename="pascal"):
    results: list[_Result] | None = None


def view(api: Api, name: str, session: str | None) -> LockView:
    pair, seen = _read(api, name)
    if pair is None and session is None:  # a contender finds out by writing
        rights.require_prefix(api, _key(name))
    return seen


def contend(api: Api, name: str, value: bytes, session: str) -> LockView:
    pair, seen = _read(api, name)
    if seen.holder:
        return seen
    if pair and pair.flags != FLAGS:
        raise Refused(f"the key {_key(name)!r} is no lock, and is left alone: choose another name")
    # Unlike a plain acquire, a transaction gives the index, which is the fencing token.
    request = _transaction(
        api, name, {"Verb": "lock", "Session": session, "Flags": FLAGS, "Value": value}
    )
    (reply,) = api.send_all([request])
    if not _has_passed(api, reply, request):
        if b"invalid session" in reply.body:
            raise SessionExpired(f"{api.name} has no session {session}")
        return seen._replace(retry_after=DELAY_POLL)  # after a lost race, the wait ends at once
    if not (results := api.decode(reply, _Outcome).results):
        raise api.bad_reply(reply, "the transaction has no result")
    index = results[0].pair.modify_index
    return seen._replace(holder=Holder(session, index, value), revision=index)


def leave(api: Api, name: str, session: str) -> bool:
    """Unlike the end of a session that holds it, this starts no lock delay."""
    request = _transaction(
        api, name, {"Verb": "check-session", "Session": session}, {"Verb": "delete"}
    )
    return _has_passed(api, api.send_all([request])[0], request)


def _key(name: str) -> str:
    return f"{name}/.lock"


def _right(name: str) -> str:
    return f"key:write on the prefix {name + '/'!r}"


def _read(api: Api, name: str) -> tuple[_Pair | None, LockView]:
    """It is read as a prefix, so that the index is one that a watch can go on from."""
    key = _key(name)
    reply = api.request("GET", f"/v1/kv/{key}", [("recurse", ""), CONSISTENT], right=_right(name))
    index = api.index(reply)
    pairs = [] if reply.code == 404 else api.decode(reply, list[_Pair])
    pair = next((each for each in pairs if each.key == key), None)
    holder = None
    if pair and pair.session:
        holder = Holder(pair.session, pair.modify_index, pair.value or b"")
    return pair, LockView(holder, index, Prefix(key), Prefix(key))


def _transaction(api: Api, name: str, *operations: dict[str, Any]) -> Request:
    body = msgspec.json.encode(
        [{"KV": {"Key": _key(name), **api.tenancy, **each}} for each in operations]
    )
    return Request("PUT", "/v1/txn", _right(name), body=body, expected=(200, 409))


def _has_passed(api: Api, reply: Reply, request: Request) -> bool:
    if reply.code == 409 and b"Permission denied" in reply.body:
        raise api.refusal(reply, request.right)
    return reply.code == 200
