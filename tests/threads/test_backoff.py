"""Delays between retries."""

import pytest

from discovery._threads import Backoff


def test_backoff_doubles_with_jitter_up_to_thirty_seconds():
    backoff = Backoff(reset_after=10)
    delays = [backoff.failed(now=0) for _ in range(60)]
    for attempt, delay in enumerate(delays):
        ceiling = min(0.05 * 2**attempt, 30)
        assert ceiling / 2 <= delay <= ceiling
    assert len(set(delays[-40:])) > 30


@pytest.mark.parametrize(("healthy_for", "resets"), [(9.9, False), (10, True)])
def test_backoff_resets_only_after_sustained_health(healthy_for, resets):
    backoff = Backoff(reset_after=10)
    for _ in range(20):
        backoff.failed(now=0)
    backoff.succeeded(now=100)
    delay = backoff.failed(now=100 + healthy_for)
    assert delay <= 0.05 if resets else delay >= 15
