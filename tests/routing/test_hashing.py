"""Consistent hashing."""

import collections
import hashlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import Instance, Snapshot
from discovery._model import edit
from discovery._routing.ring import Ring
from discovery._routing.rules import Rules
from discovery._routing.supply import Counters
from discovery._routing.traffic import Traffic

KEYS = [f"user-{n}" for n in range(100)]


def as_documented(key, weights):
    """The definition in docs/formats.md, the slow way."""

    def h(text):
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")

    def score(address):
        point = h(address) * (h(f"ring {h(key) % 512}") | 1) % 2**64 >> 20
        return -math.log1p(-((point - (h(key) >> 20)) % 2**44) / 2**44) / weights[address]

    return sorted(weights, key=score)


def test_pinned_vectors():
    """A release that changes these would send every key elsewhere during its own rollout."""
    even = Ring({f"10.0.0.{n}:80": 1 for n in range(5)})
    weighted = Ring({f"10.0.0.{n}:80": n + 1 for n in range(5)})
    keys = ["", "user-42", "é", b"\xff", "a" * 1000]
    orders = [["".join(a[7] for a in ring.walk(key)) for key in keys] for ring in (even, weighted)]
    assert orders == [
        ["23410", "23104", "31420", "23401", "43201"],
        ["23410", "23410", "34210", "43210", "43201"],
    ]


memberships = st.dictionaries(
    st.integers(0, 40).map("h{}:80".format), st.integers(1, 2), min_size=1
)
edits = st.lists(st.tuples(st.integers(0, 40).map("h{}:80".format), st.integers(0, 2)), max_size=8)


@given(memberships | st.just({f"h{n}:80": 1 for n in range(30)}), edits)
def test_history_does_not_matter_and_only_the_keys_that_must_move_do(weights, edits):
    ring = Ring(weights)
    for address, weight in edits:
        before = [ring.first(key) for key in KEYS]
        weights = {a: w for a, w in {**weights, address: weight}.items() if w} or weights
        old, ring = ring, Ring({address: weights.get(address, 0)}, ring)
        for key, owner in zip(KEYS, before, strict=True):
            assert old.first(key) == owner
            assert ring.first(key) == owner or address in (owner, ring.first(key))
    for key in KEYS[:30]:
        assert list(ring.walk(key)) == as_documented(key, weights)
        assert ring.first(key) == next(ring.walk(key))


@pytest.mark.parametrize(
    "pattern", ["10.0.0.{}:8000", "host:{}", "web-{}.internal:80", "[fd00::{}]:1"]
)
def test_the_busiest_of_fifty_gets_at_most_a_quarter_more_than_the_mean(pattern):
    ring = Ring({pattern.format(n + 1): 1 for n in range(50)})
    load = collections.Counter(ring.first(f"user-{n}") for n in range(100_000))
    assert len(load) == 50 and max(load.values()) <= 1.25 * 2000


def test_keys_go_by_weight():
    ring = Ring({"a:1": 100, "b:1": 300, "c:1": 600})
    load = collections.Counter(ring.first(f"user-{n}") for n in range(20_000))
    assert [load[a] / 20_000 for a in ("a:1", "b:1", "c:1")] == pytest.approx([0.1, 0.3, 0.6], 0.15)


def test_only_a_watch_that_hashes_builds_a_ring(discovery_registry):
    for n in range(3):
        discovery_registry.add("api", f"10.0.0.{n}:80")
    watcher = discovery_registry.client().watch_service("api")
    watcher.select()
    assert watcher.balancer._traffic.get()._ring is None
    order = as_documented("k", {instance.address: 1 for instance in watcher.snapshot().values()})
    assert [instance.address for instance in watcher.balancer.candidates("k")] == order
    assert watcher.select(key="k").address == order[0]


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3), st.sampled_from(KEYS)), max_size=25)
)
def test_a_balancer_that_has_lived_through_changes_hashes_like_a_new_one(steps):
    """Most rings miss several changes before a key needs them, and ids may share an address."""

    def new_traffic():
        return Traffic("api", Rules(), Counters())

    def instance(number, weight):
        return Instance("api", f"h{number % 55}", 80, id=str(number), weight=weight)

    traffic, snapshot = new_traffic(), Snapshot({str(n): instance(n, 1) for n in range(50)}, 1)
    for key in KEYS:
        traffic.by_key(traffic.plan(snapshot), key)
    for number, weight, key in steps:
        change = edit(snapshot, {str(number): instance(number, weight) if weight else None}, 1)
        snapshot = change.snapshot if change else snapshot
        if weight != 3:
            traffic.by_key(traffic.plan(snapshot), key)
    fresh = new_traffic()
    for key in KEYS[:40]:
        assert list(traffic.for_key(traffic.plan(snapshot), key)) == list(
            fresh.for_key(fresh.plan(snapshot), key)
        )
