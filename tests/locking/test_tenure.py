"""The decisions about a lock, on a clock that the test moves."""

import hypothesis
from hypothesis import strategies

from discovery._locking.tenure import Tenure, after_renewal, after_view, as_of, is_held
from discovery.backend import Holder, LockView

TTL = 10


def view(holder):
    return LockView.of_queue("n", [Holder(holder, 7, b"")] if holder else [], "us", 7)


def test_a_lock_is_held_from_the_sending_of_its_last_answered_renewal():
    held = after_view(Tenure("us", renewed_at=0), view("us"), 1, TTL)
    assert held.token == 7 and [is_held(held, at, TTL) for at in (8.9, 9)] == [True, False]
    renewed = after_renewal(held, sent=3, now=8, ttl=TTL)
    assert [is_held(renewed, at, TTL) for at in (11.9, 12)] == [True, False]


def test_a_late_answer_does_not_bring_a_lost_lock_back_but_keeps_a_waiter_in_line():
    late = after_renewal(Tenure("us", 0, token=7), sent=8, now=9.5, ttl=TTL)
    assert not is_held(after_view(late, view("us"), 9.5, TTL), 9.5, TTL)
    waiter = after_view(Tenure("us", 0), view("us"), 20, TTL)
    assert (waiter.token, waiter.ended) == (None, None)
    assert is_held(after_view(after_renewal(waiter, 20, 21, TTL), view("us"), 21, TTL), 21, TTL)


def test_another_holder_or_none_ends_it():
    for holder in ("them", None):
        assert after_view(Tenure("us", 0, token=7), view(holder), 1, TTL).ended


@hypothesis.given(
    strategies.lists(strategies.tuples(*[strategies.floats(0, 6)] * 3, strategies.booleans()))
)
def test_whatever_the_delays_it_is_never_held_after_the_registry_has_let_it_expire(renewals):
    tenure, now, expires_at, was_lost = Tenure("us", 0, token=7), 0.0, TTL, False
    for pause, there, back, answered in renewals:
        sent = now + pause
        if alive := sent + there < expires_at:
            expires_at = sent + there + TTL
        assert not is_held(tenure, expires_at, TTL)
        now = sent + there + back
        tenure = (
            after_renewal(tenure, sent, now, TTL) if alive and answered else as_of(tenure, now, TTL)
        )
        assert not (was_lost and is_held(tenure, now, TTL)) and not is_held(tenure, expires_at, TTL)
        was_lost = not is_held(tenure, now, TTL)
