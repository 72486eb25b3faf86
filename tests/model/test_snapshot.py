"""Snapshots, and the pacing of long loops."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from discovery import Snapshot
from discovery._model import pacing
from discovery._model.pacing import STRIDE, paced
from discovery._model.snapshot import difference, edit, replace

keys = st.integers(0, 40).map(str)
values = st.sampled_from([b"", b"1", b"2"])


@given(
    st.dictionaries(keys, values), st.lists(st.dictionaries(keys, st.none() | values, max_size=4))
)
def test_snapshots_behave_as_dicts_that_never_change(first, batches):
    history = [(Snapshot(dict(first), 0), first)]
    for revision, edits in enumerate(batches, 1):
        old, model = history[-1]
        after = {key: value for key, value in {**model, **edits}.items() if value is not None}
        change = edit(old, edits, revision)
        assert change == difference(old, Snapshot(dict(after), revision))
        assert change == replace(old, dict(after), revision)
        assert (change is None) == (after == model)
        if change:
            assert change.added.keys() == after.keys() - model.keys()
            assert change.removed == {key: model[key] for key in model.keys() - after.keys()}
            history.append((change.snapshot, after))
    for (one, before), (other, after) in itertools.permutations(history[-4:], 2):
        assert difference(one, other) == difference(Snapshot(before, 0), Snapshot(after, 0))
    for snapshot, model in history:
        assert list(snapshot.items()) == sorted(model.items())
        assert len(snapshot) == len(model)
        assert all((str(n) in snapshot) == (str(n) in model) for n in range(41))


@pytest.mark.parametrize("size", [0, STRIDE, STRIDE + 1, 10 * STRIDE])
def test_a_long_loop_gives_way_but_not_without_end(size, monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: 0.1 * len(pauses))
    monkeypatch.setattr(pacing, "time", clock)
    assert list(paced(range(size))) == list(range(size))
    assert len(pauses) == {STRIDE + 1: 1, 10 * STRIDE: 3}.get(size, 0)
