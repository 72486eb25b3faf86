"""What a backend may offer beside watching. Each capability is a small group of methods.

`Connection` inherits all the groups, so a backend gains a capability by overriding its methods.
"""

import enum

from .._model import Refused, Roster


class Capability(enum.Enum):
    """What a backend may offer beside watching services."""

    KEYS = "keys"
    """Watching a prefix, and writing keys."""
    SESSIONS = "sessions"
    REGISTRATION = "registration"
    """Registering instances. It needs sessions, unless the connection is an `AgentConnection`."""
    MEMBERS = "members"
    LOCKS = "locks"
    """Locks and elections. They need `renew_session`, `close_session` and, by default, `KEYS`."""
    TRANSACTIONS = "transactions"
    """Writing several keys atomically, on a condition. It needs `KEYS` too."""


def missing(method: str) -> Refused:
    return Refused(f"this kind of registry cannot do that: its backend has no {method}()")


class Keys:
    """The methods of `Capability.KEYS`. With them, a watch's target may also be a `Prefix`."""

    def put(self, key: str, value: bytes) -> None:
        raise missing("put")

    def delete(self, key: str) -> None:
        raise missing("delete")


class Sessions:
    """The methods of `Capability.SESSIONS`."""

    def open_session(self) -> str:
        """Open a session for `settings.ttl`, or the registry's minimum TTL, and return its id."""
        raise missing("open_session")

    def renew_session(self, session: str) -> None:
        """Extend the session's life. Raise `SessionExpired` if the registry no longer knows it."""
        raise missing("renew_session")

    def close_session(self, session: str) -> None:
        raise missing("close_session")


class MemberList:
    """The method of `Capability.MEMBERS`."""

    def members(self, timeout: float) -> Roster:
        """List the registry's servers within `timeout` per request. It is called twice a second."""
        raise missing("members")
