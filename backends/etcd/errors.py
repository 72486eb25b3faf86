"""What etcd's errors mean to the core."""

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


class BadToken(Unavailable):
    """The token has been dropped, so the next request logs in again."""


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
    ("too many operations", Refused, "Raise --max-txn-ops."),
    ("too many requests", Overloaded, "Backing off."),
    ("no leader", NoLeader, "The member has lost its quorum."),
    ("leader changed", Unavailable, "An election is under way."),
    ("request timed out", Unavailable, "The member is overloaded, or losing its quorum."),
    ("not supported for learner", Unavailable, "Take the learner out of the URL."),
    ("corrupt cluster", Unavailable, "See `etcdctl alarm list`."),
    *((phrase, Unavailable, "Logging in again.") for phrase in _BAD_TOKEN),
)


def is_bad_token(text: str) -> bool:
    return any(phrase in text for phrase in _BAD_TOKEN)


def from_text(text: str, endpoint: Endpoint, right: str) -> DiscoveryError:
    for phrase, kind, advice in _MEANINGS:
        if phrase in text:
            return kind(f"etcd at {endpoint}: {text}. {advice.format(right=right)}")
    return Unavailable(
        f"etcd at {endpoint}: {text}. Check that it is up, and any proxy in between."
    )
