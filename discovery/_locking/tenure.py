"""When a lock is held, as plain functions of what the registry has said and of the time.

A registry keeps a session for `ttl` from when it *gets* a renewal. The holder counts a little less
than that, from when it *sent* the renewal. So the holder stops before anyone else can begin.
"""

from typing import NamedTuple

from ..backend import LockView

MAX_TTL = 60.0  # Consul's longest lock delay
MARGIN = 0.1  # of `ttl`: for clocks that run at different rates, and for the holder to stop


class Tenure(NamedTuple):
    session: str
    renewed_at: float
    """When the last renewal that was answered had been sent."""
    token: int | None = None
    """The fencing token, or None while the session waits for the lock."""
    ended: str | None = None
    """Why the tenure is over, or None. A tenure that has ended never resumes."""


def valid_until(tenure: Tenure, ttl: float) -> float:
    return tenure.renewed_at + (1 - MARGIN) * ttl


def renewal_at(tenure: Tenure, ttl: float) -> float:
    return tenure.renewed_at + ttl / 4


def is_held(tenure: Tenure, now: float, ttl: float) -> bool:
    return tenure.token is not None and not tenure.ended and now < valid_until(tenure, ttl)


def as_of(tenure: Tenure, now: float, ttl: float) -> Tenure:
    """Return the tenure, ended if its time has run out, even if a late answer would renew it."""
    if tenure.token is not None and not is_held(tenure, now, ttl):
        return ended(tenure, "the registry has not confirmed it in time")
    return tenure


def after_renewal(tenure: Tenure, sent: float, now: float, ttl: float) -> Tenure:
    return as_of(tenure, now, ttl)._replace(renewed_at=sent)


def after_view(tenure: Tenure, view: LockView, now: float, ttl: float) -> Tenure:
    holder = view.holder if view.holder and view.holder.session == tenure.session else None
    if tenure.token is not None:
        return as_of(tenure, now, ttl) if holder else ended(tenure, "it was deleted or revoked")
    # A waiter whose renewal is overdue must renew before it takes its turn, or it would soon lose.
    if holder and not tenure.ended and now < tenure.renewed_at + ttl / 2:
        return tenure._replace(token=holder.token)
    return tenure


def ended(tenure: Tenure, reason: str) -> Tenure:
    return tenure if tenure.ended else tenure._replace(ended=reason)
