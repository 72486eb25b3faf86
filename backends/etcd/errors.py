"""What etcd's errors mean to the core."""

import grpc

from discovery import DiscoveryError
from discovery.backend import (
    AccessDenied,
    Endpoint,
    HistoryGone,
    Overloaded,
    Refused,
    SessionExpired,
    Unavailable,
)


class NoLeader(Unavailable):
    """The member answers, but has lost its quorum."""


_LATE = "did not answer in time"

# A refused watch has only a text, and etcd's status codes vary by version, so match the text.
_BAD_TOKEN = ("invalid auth token", "revision of auth store is old", "revision in header is old")
_MEANINGS: tuple[tuple[str, type[DiscoveryError], str], ...] = (
    ("has been compacted", HistoryGone, "Reading it again."),
    ("is a future revision", HistoryGone, "The cluster was wiped or restored. Reading it again."),
    ("requested lease not found", SessionExpired, "Opening a new session."),
    ("authentication failed", AccessDenied, "Check the user and password."),
    ("user name is empty", AccessDenied, "The cluster wants a login: add user:password@."),
    ("permission denied", AccessDenied, "Grant the user a role with {right}."),
    ("database space exceeded", Refused, "Compact, defragment and disarm the NOSPACE alarm."),
    ("request is too large", Refused, "Store less, or raise --max-request-bytes."),
    ("received message larger than max", Refused, "Store less, or raise --max-request-bytes."),
    ("Received message larger than max", Refused, "Watch less, or raise max_bytes."),
    ("too many operations", Refused, "Raise --max-txn-ops."),
    ("too many requests", Overloaded, "Backing off."),
    *(
        (phrase, Unavailable, "Check server_name, or the certificate's ca_file.")
        for phrase in ("Hostname Verification", "not in peer certificate")  # by gRPC's version
    ),
    ("andshake", Unavailable, "Check ca_file, server_name, and that this port speaks TLS."),
    ("no leader", NoLeader, "The member has lost its quorum."),
    ("leader changed", Unavailable, "An election is under way."),
    ("request timed out", Unavailable, "The member is overloaded, or losing its quorum."),
    ("not supported for learner", Unavailable, "Take the learner out of the URL."),
    ("corrupt cluster", Unavailable, "See `etcdctl alarm list`."),
    ("Too many open files", Unavailable, "Check this process's limit on descriptors."),
    *((phrase, Unavailable, "Logging in again.") for phrase in _BAD_TOKEN),
)


def is_bad_token(text: str) -> bool:
    return any(phrase in text for phrase in _BAD_TOKEN)


def is_timeout(error: Unavailable) -> bool:
    return _LATE in str(error)


def from_text(text: str, endpoint: Endpoint, right: str) -> DiscoveryError:
    for phrase, kind, advice in _MEANINGS:
        if phrase in text:
            return kind(f"etcd at {endpoint}: {text}. {advice.format(right=right)}")
    return Unavailable(
        f"etcd at {endpoint}: {text}. Check that it is up, and whether it wants TLS."
        " It may also want a client certificate."
    )


def from_rpc(error: grpc.RpcError, endpoint: Endpoint, right: str) -> DiscoveryError:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"etcd at {endpoint} {_LATE}. It may be frozen, cut off or overloaded.")
    return from_text(error.details() or error.code().name, endpoint, right)
