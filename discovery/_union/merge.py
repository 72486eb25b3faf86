"""Combining the instances of several registries. Nothing here has a thread, lock or clock."""

from collections.abc import Sequence

import attrs

from .._model import Change, Instance, Snapshot

Records = dict[str, Instance]
"""What one registry lists at one address, by key."""


class Merge:
    """The union of the registries' instances. The first registry to list an address wins it."""

    def __init__(self, are_fallbacks: Sequence[bool]) -> None:
        self.entries: tuple[Records, Records] = {}, {}
        """The result: the instances of the main registries, and those that only a fallback has."""
        self.serving = 0
        """How many of the main registries' instances are not draining."""
        self._are_fallbacks = are_fallbacks
        self._seen: list[Snapshot[Instance] | None] = [None for _ in are_fallbacks]
        self._listed: list[dict[str, Records]] = [{} for _ in are_fallbacks]
        self._keys: dict[str, list[str]] = {}  # for each address, its keys in `entries`

    def take(self, index: int, change: Change[Instance]) -> set[str]:
        """Take in one registry's next change, and return the keys that it may have altered."""
        listed, before, addresses = self._listed[index], self._seen[index], {}
        self._seen[index] = change.snapshot
        for key in (*change.removed, *change.updated):
            assert before is not None
            address = before[key].address
            del listed[address][key]
            if not listed[address]:
                del listed[address]
            addresses[address] = self._keys.get(address, [])
        for key, instance in (*change.added.items(), *change.updated.items()):
            listed.setdefault(address := instance.address, {})[key] = instance
            addresses[address] = self._keys.get(address, [])
        altered = set()
        for address in addresses:  # vacate them all first, so that a key can change its address
            altered.update(self._vacate(address))
        for address, old_keys in addresses.items():
            altered.update(self._fill(address, old_keys))
        return altered

    def _vacate(self, address: str) -> list[str]:
        main, fallback = self.entries
        for key in (keys := self._keys.pop(address, [])):
            if key in main:
                self.serving -= not main.pop(key).draining
            else:
                del fallback[key]
        return keys

    def _fill(self, address: str, old_keys: list[str]) -> list[str]:
        found = [(index, at[address]) for index, at in enumerate(self._listed) if address in at]
        if not found:
            return []
        (index, records), keys = found[0], self._keys.setdefault(address, [])
        # Only this tier's drains count: in another datacenter, the same private address is likely
        # another machine's.
        tier = [rows for at, rows in found if self._are_fallbacks[at] == self._are_fallbacks[index]]
        is_drained = any(all(each.draining for each in rows.values()) for rows in tier)
        for key, instance in records.items():
            if is_drained and not instance.draining:
                instance = attrs.evolve(instance, draining=True)
            # An id that another address uses too gets the suffix `@address`, and keeps it while
            # listed.
            while f"{key}@{address}" in old_keys or any(key in each for each in self.entries):
                key = f"{key}@{address}"
            self.entries[self._are_fallbacks[index]][key] = instance
            self.serving += not (instance.draining or self._are_fallbacks[index])
            keys.append(key)
        return keys
