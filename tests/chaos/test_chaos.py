"""A short fault campaign, and the proof that its judges can convict."""

import contextlib
import time

import attrs
import pytest

from discovery import State
from discovery._keys.config import _ConfigStore
from discovery._keys.writes import _Commit
from discovery._locking import tenure
from discovery._threads import now
from discovery._watch import MergedStore, Proved, RegistrySource, freshness
from discovery._watch.freshness import FreshnessChecker
from tests.chaos.campaign import TTL, Campaign
from tests.chaos.kubernetes import KubernetesCampaign
from tests.chaos.union import Union


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_a_short_schedule_breaks_no_promise(kind):
    campaign = Campaign(kind, seed=1)
    campaign.run(16)
    assert all(judge.live_samples and judge.changes > 8 for judge in campaign.judges)
    assert campaign.contenders.acquisitions > 3 and campaign.fences.writes > 3


def test_a_short_schedule_breaks_no_promise_on_kubernetes():
    campaign = KubernetesCampaign("kubernetes", seed=1)
    campaign.run(1, only=["mute", "rename", "holder"])
    assert all(judge.live_samples and judge.changes > 3 for judge in campaign.judges)


def test_changes_that_move_no_index_a_fork_and_an_eviction_break_no_promise():
    Campaign("consul", seed=1).run(3, only=["rename", "parent_delete", "fork", "evict"])


def test_with_a_union_that_trusts_its_first_registry_alone_the_campaign_fails(monkeypatch):
    outage = Union.outage

    @contextlib.contextmanager
    def long_outage(self):
        """One that ends between two proofs of the first registry would make no age wrong."""
        with outage(self):
            time.sleep(TTL)
            yield

    monkeypatch.setattr(Union, "outage", long_outage)
    monkeypatch.setattr(MergedStore, "status", lambda self: self.parts[0].status())
    with pytest.raises(AssertionError, match=r"union, there: an age of"):
        Campaign("etcd", seed=1).run(1, only=["other_registry"])


def test_with_a_configuration_that_takes_each_part_on_trust_the_campaign_fails(monkeypatch):
    live = {"state": State.LIVE, "age": 0.0}
    status = _ConfigStore.status
    monkeypatch.setattr(_ConfigStore, "status", lambda self: attrs.evolve(status(self), **live))
    with pytest.raises(AssertionError, match=r"configuration, meddled: an age of"):
        Campaign("etcd", seed=1).run(1, only=["mute"])


@pytest.mark.parametrize("kind", ["etcd", "consul"])
def test_with_a_fence_that_only_the_client_checks_the_campaign_fails(kind, monkeypatch):
    send = _Commit.send

    def send_unfenced(self, connection):
        self._lock = None
        return send(self, connection)

    monkeypatch.setattr(_Commit, "send", send_unfenced)
    with pytest.raises(AssertionError, match=r"a write with the token \d+ landed after"):
        Campaign(kind, seed=1).run(10, only=["evict"])


def test_without_the_proofs_the_campaign_fails(monkeypatch):
    def take_on_trust(self, batch):
        for proof in batch:
            proof.follower.store.apply(Proved(now()))
            proof.postpone(now() + 0.2)

    monkeypatch.setattr(FreshnessChecker, "_run", take_on_trust)
    with pytest.raises(AssertionError, match=r"seed 1.*meddled: LIVE with state"):
        Campaign("etcd", seed=1).run(1, only=["mute"])


def test_with_proofs_that_come_too_rarely_the_campaign_fails(monkeypatch):
    monkeypatch.setattr(freshness, "jitter", lambda seconds, spread=0: 10 * seconds)
    with pytest.raises(AssertionError, match="after a quiet ttl"):
        Campaign("etcd", seed=1).run(1, only=["slow"])


def test_without_the_resync_the_campaign_fails(monkeypatch):
    resync = RegistrySource._read

    def skip_ahead(self, connection):
        if (position := self._store.state.position) is None:
            return resync(self, connection)
        return self._store.apply(Proved(now(), position, connection.probe(self._target)))

    monkeypatch.setattr(RegistrySource, "_read", skip_ahead)
    with pytest.raises(AssertionError, match=r"seed 1.*cabled: LIVE with state"):
        Campaign("etcd", seed=1).run(1, only=["compact"])


def test_without_the_safety_margin_two_hold_the_lock(monkeypatch):
    """The margin is counting from when a renewal was sent, and a little less than `ttl`."""
    Campaign("etcd", seed=1).run(1, only=["holder"])
    monkeypatch.setattr(tenure, "MARGIN", 0.0)
    monkeypatch.setattr(
        tenure, "after_renewal", lambda old, sent, now, ttl: old._replace(renewed_at=now)
    )
    with pytest.raises(AssertionError, match=r"cabled and \w+ both held"):
        Campaign("etcd", seed=1).run(3, only=["holder"])
