"""The keys behind a snapshot: their versions, the malformed ones, and the limits on their size."""

import logging
from collections.abc import Mapping
from typing import Any

from .._model import Batch, Malformed, Members, Prefix, Settings, Target, paced

log = logging.getLogger("discovery")


class KeyIndex:
    """Only the watch's thread changes it. Its length includes the malformed records."""

    def __init__(self, target: Target | Members, settings: Settings) -> None:
        self._target = target
        self._settings = settings
        self._versions: dict[str, int] = {}
        self._malformed: dict[str, Malformed] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def malformed(self) -> Mapping[str, Malformed]:
        return self._malformed

    @property
    def value_bytes(self) -> int:
        """The size of a prefix's values. For a service it is 0."""
        return self._bytes

    def apply(self, batch: Batch, held: Mapping[str, Any]) -> dict[str, Any]:
        """Index a batch, and return its usable values. `held` is the snapshot before it.

        In the result for a batch that is not complete, None is a removal. A batch that is over a
        limit raises `Refused` and changes nothing.
        """
        if not isinstance(self._target, Members):
            self._admit(batch, held)
        reported = self._malformed
        if batch.complete:
            self._versions, self._malformed = {}, {}
        versions, malformed = self._versions, self._malformed
        values: dict[str, Any] = {}
        for key, value, version in paced(batch.entries):
            versions[key], values[key] = version, value
            if type(value) is Malformed:
                if reported.get(key) != value:
                    log.warning("%s: skipping the record %r: %r", self._target, key, value.reason)
                malformed[key], values[key] = value, None
                if batch.complete:
                    del values[key]
                continue
            if value is None:
                del versions[key]
            if malformed:
                malformed.pop(key, None)
        return values

    def matches(self, batch: Batch, held: Mapping[str, Any]) -> bool:
        """Whether a complete batch, with values or with versions alone, is what is held."""
        return len(batch.entries) == len(self._versions) and all(
            self._versions.get(key) == version
            and (value is None or value == self._malformed.get(key, held.get(key)))
            for key, value, version in paced(batch.entries)
        )

    def _admit(self, batch: Batch, held: Mapping[str, Any]) -> None:
        known, size = self._versions, self._bytes
        if batch.complete:
            known, size, held = {}, 0, {}
        entries = len(known) + len(batch.entries)
        if entries > self._settings.max_entries:  # that was an upper bound, so count exactly
            entries = len(known) + sum(
                (value is not None) - (key in known) for key, value, _ in batch.entries
            )
        if isinstance(self._target, Prefix):
            for key, value, _ in batch.entries:
                size += len(value or b"") - len(held.get(key, b""))
        self._settings.check_size(self._target, entries=entries, size=size)
        self._bytes = size
