"""A short fault campaign, and the proof that its judges can convict."""

import pytest

from discovery._clock import now
from discovery._loop import WatchLoop
from discovery._prover import Prover

from .chaos.campaign import Campaign


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_a_short_schedule_breaks_no_promise(kind):
    campaign = Campaign(kind, seed=1)
    campaign.run(8)
    assert all(judge.live_samples and judge.changes > 8 for judge in campaign.judges)


def test_without_the_proofs_the_campaign_fails(monkeypatch):
    def take_on_trust(self, feed):
        feed.mirror.replica.prove(now())
        return 0.2

    monkeypatch.setattr(Prover, "_look", take_on_trust)
    with pytest.raises(AssertionError, match=r"seed 1.*meddled: LIVE with state"):
        Campaign("etcd", seed=1).run(1, only="mute")


def test_without_the_resync_the_campaign_fails(monkeypatch):
    resync = WatchLoop._resync

    def skip_ahead(self, connection):
        if (position := self._replica.position) is None:
            return resync(self, connection)
        self._must_read = False
        return self._replica.confirm(position, connection.probe(self._target), now())

    monkeypatch.setattr(WatchLoop, "_resync", skip_ahead)
    with pytest.raises(AssertionError, match=r"seed 1.*cabled: LIVE with state"):
        Campaign("etcd", seed=1).run(1, only="compact")
