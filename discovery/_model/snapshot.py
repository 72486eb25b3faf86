"""What a watcher knows at one revision, and the difference between two such states.

The functions here use `Snapshot`'s private fields. They are not methods, so users do not see them.
"""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import attrs

from .pacing import paced

V = TypeVar("V")


class Snapshot(Mapping[str, V]):
    """An immutable mapping, in key order, of a state that the registry really had.

    `revision` is the etcd revision or Consul index at which the watcher got these contents.
    """

    # A large shared base and a small private overlay, in which None marks a removal. A change
    # copies only the overlay. Once those copies add up to the snapshot's size, the overlay is
    # merged into a new base. On average a change then costs about sqrt(n).
    __slots__ = ("_base", "_copied", "_keys", "_length", "_overlay", "_revision")

    def __init__(self, entries: dict[str, V], revision: int) -> None:
        self._base = entries
        self._overlay: dict[str, V | None] = {}
        self._copied = 0
        self._length = len(entries)
        self._revision = revision
        self._keys: list[str] | None = None

    @property
    def revision(self) -> int:
        return self._revision

    def __getitem__(self, key: str) -> V:
        value = self._find(key)
        if value is None:
            raise KeyError(key)
        return value

    def __iter__(self) -> Iterator[str]:
        if self._keys is None:
            self._keys = sorted(self._merged())
        return iter(self._keys)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Snapshot of {self._length} at revision {self._revision}>"

    def _find(self, key: str) -> V | None:
        return self._overlay[key] if key in self._overlay else self._base.get(key)

    def _merged(self) -> dict[str, V]:
        if not self._overlay:
            return self._base
        merged: dict[str, Any] = self._base | self._overlay
        for key in [key for key, value in self._overlay.items() if value is None]:
            del merged[key]
        return merged


@attrs.frozen
class Change(Generic[V]):
    """The difference between a snapshot and the next. `removed` holds the values that went away."""

    added: Mapping[str, V]
    updated: Mapping[str, V]
    removed: Mapping[str, V]
    snapshot: Snapshot[V]


def edit(old: Snapshot[V], edits: Mapping[str, V | None], revision: int) -> Change[V] | None:
    """Apply puts and deletes (None) as one step. Return None if they alter nothing."""
    added, updated, removed = _classify(old, edits)
    if not (added or updated or removed):
        return None
    new = Snapshot(old._base, revision)
    new._overlay = {**old._overlay, **added, **updated, **dict.fromkeys(removed)}
    new._length = old._length + len(added) - len(removed)
    new._copied = old._copied + len(new._overlay)
    if new._copied > new._length:
        new._base, new._overlay, new._copied = new._merged(), {}, 0
    return _change(added, updated, removed, new)


def replace(old: Snapshot[V] | None, entries: dict[str, V], revision: int) -> Change[V] | None:
    """Return the change from `old` to `entries`, or None. Unchanged values stay shared."""
    if old is None:
        return difference(None, Snapshot(entries, revision))
    return edit(old, _candidate_edits(old._merged(), entries), revision)


def difference(old: Snapshot[V] | None, new: Snapshot[V]) -> Change[V] | None:
    """Return the change from `old` to `new`, or None if equal. If `old` is None, all is added."""
    if old is None:
        return _change(new._merged(), {}, {}, new)
    if old._base is new._base:
        edits = {key: new._find(key) for key in old._overlay | new._overlay}
    else:
        edits = _candidate_edits(old._merged(), new._merged())
    added, updated, removed = _classify(old, edits)
    return _change(added, updated, removed, new) if added or updated or removed else None


def _candidate_edits(before: dict[str, V], after: dict[str, V]) -> dict[str, V | None]:
    """Edits that turn `before` into `after`. It compares by identity, so some may be no-ops."""
    edits: dict[str, V | None] = {k: v for k, v in after.items() if before.get(k) is not v}
    if not before.keys() <= after.keys():
        edits.update({key: None for key in before if key not in after})
    return edits


def _classify(
    old: Snapshot[V], edits: Mapping[str, V | None]
) -> tuple[dict[str, V], dict[str, V], dict[str, V]]:
    """Split edits into those that add, update and remove. No-ops are dropped."""
    added, updated, removed = {}, {}, {}
    base, overlay = old._base, old._overlay
    for key, value in paced(edits.items()):
        before = overlay[key] if key in overlay else base.get(key)
        if value is None:
            if before is not None:
                removed[key] = before
        elif before is None:
            added[key] = value
        elif not (before is value or before == value):
            updated[key] = value
    return added, updated, removed


def _change(
    added: dict[str, V], updated: dict[str, V], removed: dict[str, V], snapshot: Snapshot[V]
) -> Change[V]:
    return Change(
        MappingProxyType(added), MappingProxyType(updated), MappingProxyType(removed), snapshot
    )
