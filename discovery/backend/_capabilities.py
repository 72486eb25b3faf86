"""What a backend may offer beside watching. Each capability is a small group of methods.

`Connection` inherits them all, so a backend claims one just by writing its methods.
"""

import enum

from .._model import Refused, Roster


class Capability(enum.Enum):
    """What a backend may offer beside watching services."""

    KEYS = "keys"
    """Watching a prefix, and writing keys."""
    SESSIONS = "sessions"
    REGISTRATION = "registration"
    """It needs sessions too, unless the connection is an `AgentConnection`."""
    MEMBERS = "members"
    LOCKS = "locks"
    """It needs `renew_session` and `close_session` too, and by default keys."""
    TRANSACTIONS = "transactions"
    """Writing keys in one step, on a condition. It needs keys too."""


def missing(method: str) -> Refused:
    return Refused(f"this kind of registry cannot do that: its backend has no {method}()")


class Keys:
    """`Capability.KEYS`. With it, a target may also be a `Prefix`."""

    def put(self, key: str, value: bytes) -> None:
        raise missing("put")

    def delete(self, key: str) -> None:
        raise missing("delete")


class Sessions:
    """`Capability.SESSIONS`."""

    def open_session(self) -> str:
        """Start a session that lasts `settings.ttl`, or the registry's minimum."""
        raise missing("open_session")

    def renew_session(self, session: str) -> None:
        """Raises `SessionExpired` if the registry no longer knows it."""
        raise missing("renew_session")

    def close_session(self, session: str) -> None:
        raise missing("close_session")


class MemberList:
    """`Capability.MEMBERS`."""

    def members(self, timeout: float) -> Roster:
        """The registry's servers. Polled twice a second; each request gets only `timeout`."""
        raise Refused("this kind of registry cannot list its members")
