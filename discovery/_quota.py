"""The limits on how large a watch may grow."""

from collections.abc import Mapping
from typing import Any

from ._replica import Replica
from ._settings import Settings
from ._target import Batch, Prefix, Target


class Quota:
    def __init__(self, target: Target, replica: Replica[Any], settings: Settings) -> None:
        self._target = target
        self._replica = replica
        self._settings = settings
        self._bytes = 0

    def admit(self, batch: Batch) -> None:
        """Count a batch that is about to be applied, or raise `Refused`."""
        position = None if batch.complete else self._replica.position
        held = position.size if position else 0
        entries = held + len(batch.entries)
        if position and entries > self._settings.max_entries:
            holds = self._replica.holds
            entries = held + sum(
                (value is not None) - holds(key) for key, value, _ in batch.entries
            )
        size = 0
        if isinstance(self._target, Prefix):
            before: Mapping[str, bytes] = position.snapshot if position else {}
            size = self._bytes if position else 0
            for key, value, _ in batch.entries:
                size += len(value or b"") - len(before.get(key, b""))
        self._settings.check_size(self._target, entries=entries, size=size)
        self._bytes = size
