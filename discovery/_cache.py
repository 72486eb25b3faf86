"""When a watch's snapshot goes to disk, and when it comes back."""

import hashlib
import logging
import threading
import time
from typing import Any

from ._cachefile import CacheFile, Header
from ._callbacks import CallbackPool
from ._clock import now
from ._mirror import Mirror
from ._settings import Settings
from ._snapshot import Snapshot
from ._timer import Timer

log = logging.getLogger("discovery")

CLOCK_SLACK = 1.0


class Cache:
    """All disk work is done in the pool, so a slow disk holds up no read, watch or proof."""

    def __init__(
        self,
        file: CacheFile,
        mirror: Mirror[Any],
        settings: Settings,
        timer: Timer,
        pool: CallbackPool,
    ) -> None:
        self._file = file
        self._mirror = mirror
        self._settings = settings
        self._timer = timer
        self._pool = pool
        self._saving = threading.Lock()
        self._restoring = threading.Lock()  # taken once, and never released
        self._encoded: tuple[Snapshot[Any], bytes, str] | None = None
        self._failing = False

    def started(self) -> None:
        """The registry gets a moment, so that a healthy boot never serves the file."""
        self._timer.after(min(1.0, self._settings.ready_timeout / 2), self.restore_soon)

    def restore_soon(self) -> None:
        if self._mirror.replica.snapshot is None and self._restoring.acquire(blocking=False):
            self._pool.submit(self._restore)

    def refreshed(self) -> None:
        self._timer.after(min(1.0, self._settings.period / 2), self.save_soon)

    def save_soon(self) -> None:
        if self._mirror.replica.position is not None:  # what the registry itself has said
            self._pool.submit(self._save)

    def _restore(self) -> None:
        try:
            snapshot, proven_at = self._file.load()
            age = time.time() - proven_at
            if not -CLOCK_SLACK <= age <= self._settings.cache_max_age:
                raise ValueError(f"its age of {age:.0f} s is not within cache_max_age")
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("not using the cache file %s: %s", self._file.path, error)
        else:
            self._mirror.restore(snapshot, now() - max(0.0, age))

    def _save(self) -> None:
        if not self._saving.acquire(blocking=False):
            return self.refreshed()
        try:
            self._write_if_newer()
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the cache file %s: %s", self._file.path, error)
            self._failing = True
        finally:
            self._saving.release()
        return None

    def _write_if_newer(self) -> None:
        replica = self._mirror.replica
        proven_at = time.time() - replica.status().age  # first: a later snapshot is no older
        snapshot = replica.snapshot
        assert snapshot is not None
        if self._encoded is None:
            self._file.remove_abandoned()
        if self._encoded is None or self._encoded[0] is not snapshot:
            body = self._file.encode(snapshot)
            self._encoded = snapshot, body, hashlib.sha256(body).hexdigest()
        _, body, digest = self._encoded
        header = Header(snapshot.revision, proven_at, digest)
        if not self._is_covered(header):
            self._file.write(header, body)

    def _is_covered(self, ours: Header) -> bool:
        """Whether another worker's file is as good, which keeps many from all writing."""
        try:
            theirs = self._file.header()
        except (OSError, ValueError):
            return False
        lead = theirs.proven_at - ours.proven_at
        if theirs.proven_at > time.time() + CLOCK_SLACK:
            return False
        return lead > -self._settings.period / 2 if theirs.sha256 == ours.sha256 else lead > 0.01
