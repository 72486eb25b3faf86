"""What the instances of several registries add up to."""

from hypothesis import given
from hypothesis import strategies as st

from discovery import Instance, Snapshot
from discovery._model import difference
from discovery._union.merge import Merge

RECORDS = st.dictionaries(
    st.sampled_from(["a", "b", "c", "a@h:1"]), st.tuples(st.integers(1, 3), st.booleans())
)


def expected(states):
    """By address: whether only the fallback has it, and its ids with whether each drains."""
    found = {}
    for port in (1, 2, 3):
        rows = [{id: d for id, (p, d) in state.items() if p == port} for state in states]
        if listing := [index for index, each in enumerate(rows) if each]:
            drained = any(
                all(rows[index].values()) for index in listing if index in (listing[0], 1)
            )
            own = {(id, draining or drained) for id, draining in rows[listing[0]].items()}
            found[port] = listing[0] == 2, own
    return found


@given(st.lists(st.tuples(st.integers(0, 2), RECORDS), max_size=12))
def test_any_changes_give_the_union_of_the_last_states(steps):
    merge, states, snapshots, copy = Merge([False, False, True]), [{}] * 3, [None] * 3, {}
    for index, state in steps:
        entries = {id: Instance("s", "h", p, id=id, draining=d) for id, (p, d) in state.items()}
        if change := difference(snapshots[index], Snapshot(entries, 1)):
            states[index], snapshots[index] = state, change.snapshot
            altered = merge.take(index, change)
            tiers = {
                k: (n == 1, v) for n, each in enumerate(merge.entries) for k, v in each.items()
            }
            assert len(tiers) == sum(map(len, merge.entries))
            assert {k for k in tiers | copy if tiers.get(k) != copy.get(k)} <= altered
            copy, found = tiers, {}
            for is_fallback, each in tiers.values():
                found.setdefault(each.port, (is_fallback, set()))[1].add((each.id, each.draining))
            assert found == expected(states)
            assert merge.serving == sum(not each.draining for each in merge.entries[0].values())
