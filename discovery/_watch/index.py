"""The keys behind a snapshot: their versions, the malformed ones, and the limits on their size."""

import logging
from collections.abc import Mapping
from typing import Any

from .._config import Settings
from .._formats import Malformed, as_offered
from .._model import Batch, Members, Prefix, Watched, paced

log = logging.getLogger("discovery")


class KeyIndex:
    """Tracks a watch's keys, malformed ones included. Only the watch's thread changes it."""

    def __init__(self, target: Watched, settings: Settings) -> None:
        self.bytes = 0
        """The total size of the entries, as far as it is known."""
        self._target = target
        self._settings = settings
        self._versions: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._malformed: dict[str, Malformed] = {}
        self._last_warning: Malformed | None = None

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def bulk(self) -> int:
        """The cost of reading the target: the number of entries plus the number of kilobytes."""
        return len(self) + self.bytes // 1000

    @property
    def malformed(self) -> Mapping[str, Malformed]:
        """The records left out of the snapshot. Only the watch's thread may iterate over them."""
        return self._malformed

    def apply(self, batch: Batch) -> dict[str, Any]:
        """Index a batch, and return its usable values.

        In the result for a batch that is not complete, None is a removal. A batch that is over a
        limit raises `Refused` and changes nothing.
        """
        if not isinstance(self._target, Members):
            self._admit(batch)
        reported = self._malformed
        if batch.complete:
            self._versions, self._malformed = {}, {}
        versions, malformed = self._versions, self._malformed
        values: dict[str, Any] = {}
        for key, found, version in paced(batch.entries):
            versions[key] = version
            value = values[key] = as_offered(found)
            if type(value) is Malformed:
                if reported.get(key) != value:
                    self._report(key, value)
                malformed[key], values[key] = value, None
                if batch.complete:
                    del values[key]
                continue
            if value is None:
                del versions[key]
                self._sizes.pop(key, None)
            if malformed:
                malformed.pop(key, None)
        return values

    def matches(self, batch: Batch, held: Mapping[str, Any]) -> bool:
        """Whether a complete batch matches `held`. If it has no values, only versions count."""
        return len(batch.entries) == len(self._versions) and all(
            self._versions.get(key) == version
            and (value is None or as_offered(value) == self._malformed.get(key, held.get(key)))
            for key, value, version in paced(batch.entries)
        )

    def _report(self, key: str, record: Malformed) -> None:
        """Log a skipped record. Repeats of one fault, as from a lock's keys, are only DEBUG."""
        level = logging.DEBUG if record == self._last_warning else logging.WARNING
        self._last_warning = record
        log.log(level, "%s: skipping the record %r: %r", self._target, key, record.reason)

    def _admit(self, batch: Batch) -> None:
        known, sizes, total = self._versions, self._sizes, self.bytes
        if batch.complete:
            known, sizes, total = {}, {}, 0
        entries = len(known) + len(batch.entries)
        if entries > self._settings.max_entries:  # that was an upper bound, so count exactly
            entries = len(known) + sum(
                (value is not None) - (key in known) for key, value, _ in batch.entries
            )
        changed = self._sizes_in(batch)
        total += sum(changed.values()) - sum(sizes.get(key, 0) for key in changed if sizes)
        self._settings.check_size(self._target, entries=entries, size=total)
        sizes.update(changed)
        self._sizes, self.bytes = sizes, total

    def _sizes_in(self, batch: Batch) -> dict[str, int]:
        if batch.sizes:
            return dict(zip((entry[0] for entry in batch.entries), batch.sizes, strict=True))
        if isinstance(self._target, Prefix):
            values = ((key, value) for key, value, _ in batch.entries)
            return {key: len(value) if isinstance(value, bytes) else 0 for key, value in values}
        return {}
