"""Decides when a watch's snapshot is saved to disk, and when the saved one is served."""

import atexit
import hashlib
import logging
import threading
import time
import weakref
from typing import Any

from .._config import Settings
from .._model import DiscoveryError, Snapshot, Unavailable
from .._threads import CallbackPool, PerProcess, Scheduler, now, start_thread
from .cachefile import CacheFile, Header
from .state import Restored
from .store import Observer, Store

log = logging.getLogger("discovery")

CLOCK_SLACK = 1.0
EXIT_PATIENCE = 2.0  # seconds that an exit waits for the disk

_in_use: "PerProcess[weakref.WeakSet[Cache]]" = PerProcess(lambda parent: weakref.WeakSet())


@atexit.register
def _save_at_exit() -> None:
    """Save every cache, since a job may exit before a save is due, without closing its client."""

    def save_all() -> None:
        for cache in caches:
            cache.save(patience=EXIT_PATIENCE)

    if caches := list(_in_use.get()):
        try:
            start_thread("cache", save_all).join(EXIT_PATIENCE)
        except Unavailable:  # Python 3.12 starts no thread at exit
            save_all()


class Cache(Observer):
    """Saves and restores one store's snapshot on the pool, so that a slow disk delays no watch."""

    def __init__(
        self,
        file: CacheFile,
        store: Store[Any],
        settings: Settings,
        scheduler: Scheduler,
        pool: CallbackPool,
    ) -> None:
        self.was_tried = False
        self._file = file
        self._store = store
        self._settings = settings
        self._scheduler = scheduler
        self._pool = pool
        self._saving = threading.Lock()
        self._restoring = threading.Lock()  # taken once, and never released
        self._encoded: tuple[Snapshot[Any], bytes, str] | None = None
        self._failing = self._has_tried_to_save = False
        _in_use.get().add(self)

    def failed(self, error: DiscoveryError, snapshot: Snapshot[Any] | None) -> None:
        self.restore_soon()

    def restore_soon(self) -> None:
        if self._store.snapshot is None and self._restoring.acquire(blocking=False):
            self._pool.submit(self._restore)

    def refreshed(self) -> None:
        # The first snapshot is saved at once, since a short-lived process may skip `atexit`.
        later = min(1.0, self._settings.period / 2) if self._has_tried_to_save else 0.0
        self._scheduler.after(later, self.save_soon)

    def close(self) -> None:
        self._scheduler.cancel(self.restore_soon)
        self._scheduler.cancel(self.save_soon)
        self.save_soon()

    def save_soon(self) -> None:
        if self._store.state.position is not None:
            self._pool.submit(self.save)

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
            self._store.apply(Restored(snapshot, now() - max(0.0, age), from_cache=True))
        self.was_tried = True
        self._store.wake_waiters()

    def save(self, patience: float = 0.0) -> None:
        """Save the snapshot, waiting up to `patience` seconds for a save that is under way."""
        if self._store.state.position is None:  # never save a snapshot that came from the file
            return
        self._has_tried_to_save = True
        if not self._saving.acquire(timeout=patience):
            self.refreshed()  # another save is under way, so try again later
            return
        is_last = self._store.closed
        try:
            self._write_if_newer()
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the cache file %s: %s", self._file.path, error)
            self._failing = True
        finally:
            if is_last:
                _in_use.get().discard(self)
            self._saving.release()

    def _write_if_newer(self) -> None:
        # The age is read first. If the snapshot is replaced in between, the age is overstated.
        proven_at = time.time() - self._store.status().age
        snapshot = self._store.snapshot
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
        """Whether the file is about as recent as `ours`, so that this worker need not write it."""
        try:
            theirs = self._file.header()
        except (OSError, ValueError):
            return False
        lead = theirs.proven_at - ours.proven_at
        if theirs.proven_at > time.time() + CLOCK_SLACK:
            return False
        return lead > -self._settings.period / 2 if theirs.sha256 == ours.sha256 else lead > 0.01
