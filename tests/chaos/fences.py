"""Lock holders that keep calling `write(lock=)`, and the order in which their writes landed."""

import contextlib
import itertools
import threading
import time

from etcd3 import etcdrpc

from discovery import LockLost, OutcomeUnknown, Unavailable
from tests.support.waiting import eventually

from .history import REFUSAL

LOCK = "fencing"


class Fences:
    """Each hold keeps rewriting a key that is named after its token."""

    def __init__(self, cluster):
        self.writes = self.refusals = 0
        self.clinging = False
        """While this is set, a holder stops only when a write fails."""
        self._cluster, self._paused, self._inside = cluster, threading.Event(), set()

    def write(self, client):
        self._inside.add(client)
        lock = client.lock(LOCK)
        try:
            with contextlib.suppress(Unavailable, OutcomeUnknown):
                if not self._paused.is_set() and lock.acquire(1):
                    self._hold(client, lock)
        finally:
            self._inside.discard(client)

    def evict(self):
        """Take the lock from a holder who is in the middle of its writes."""
        self._cluster.delete_tree(f"{LOCK}/")

    @contextlib.contextmanager
    def starting_over(self):
        """A restored backup sets the tokens back."""
        self._paused.set()
        while self._inside:
            time.sleep(0.01)
        self.check()
        yield
        self._paused.clear()

    def check(self):
        """By the registry's own revisions, each hold's last write came before the next's first."""
        (holds,) = eventually(self._try_to_read)
        for (old, _, last), (new, first, _) in itertools.pairwise(holds):
            assert last < first, f"a write with the token {old} landed after one with {new}"
        with contextlib.suppress(*REFUSAL):
            self._cluster.transact({f"fence/{token}": None for token, _, _ in holds[:-1][:60]})

    def _hold(self, client, lock):
        until = time.monotonic() + 0.3
        try:
            while (self.clinging or time.monotonic() < until) and not self._paused.is_set():
                client.write({f"fence/{lock.token}": str(self.writes)}, lock=lock)
                self.writes += 1
                time.sleep(0.05)
        except LockLost:
            self.refusals += 1
        finally:
            lock.release()

    def _try_to_read(self):
        with contextlib.suppress(*REFUSAL):
            return (sorted(self._holds()),)
        return None

    def _holds(self):
        """Each token, with the revisions of its first and last write."""
        if self._cluster.kind == "etcd":
            request = etcdrpc.RangeRequest(key=b"fence/", range_end=b"fence0")
            rows = self._cluster.call("KV", "Range", request).kvs
            return [(int(kv.key[6:]), kv.create_revision, kv.mod_revision) for kv in rows]
        rows = self._cluster.query("/v1/kv/?recurse&consistent")
        rows = [row for row in rows if row["Key"].startswith("fence/")]
        return [(int(row["Key"][6:]), row["CreateIndex"], row["ModifyIndex"]) for row in rows]
