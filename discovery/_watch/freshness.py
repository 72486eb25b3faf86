"""Running the proofs of all of a client's watches, each about four times per `ttl`.

Proofs that need the same request go in one batch, and a few batches run at once. So a round takes
about as long for 500 watches as for one, and a long read holds up no other watch.
"""

import functools
import math
import threading

from .._connection import Failover
from .._model import DiscoveryError, Overloaded, Unavailable, as_discovery_error
from .._threads import MAX_DELAY, Scheduler, StepThread, jitter, now
from .follower import Follower
from .proof import LARGE, Mark, Phase, Proof
from .state import Failed

MAX_THREADS = 8
MAX_LONG_READS = 4  # so that the other threads are always there for quick requests
PATIENCE = 0.05  # how long a due proof waits for a busy thread before another is called
GATHER = 0.02  # how long a new watch's first proof waits for others, to share their batch


class FreshnessChecker:
    """Proves that watches are current, on one thread, or up to `MAX_THREADS` if proofs queue up."""

    def __init__(self, period: float, failover: Failover, scheduler: Scheduler) -> None:
        self._period = period
        self._failover = failover
        self._scheduler = scheduler
        self._lock = threading.RLock()
        self._proofs: dict[Follower, Proof] = {}
        self._claimed: dict[int, list[Proof]] = {}  # by the index of the thread that is busy
        self._long_reads: set[int] = set()
        self.threads = [
            StepThread("freshness", functools.partial(self._step, index))
            for index in range(MAX_THREADS)
        ]

    def check(self, follower: Follower) -> None:
        """Keep proving the follower until it ends, and interrupt its stream when an audit is due.

        Call this each time that the follower opens a stream.
        """
        with self._lock:
            if follower not in self._proofs:
                self._proofs[follower] = Proof(follower, self._period, now() + GATHER)
        self._wake()

    def forget_ended(self) -> None:
        """Drop the proofs of watches that have left their connection or were closed."""
        with self._lock:
            for follower in [each for each in self._proofs if each.ended]:
                del self._proofs[follower]

    def hurry(self) -> None:
        """Start each watch's next proof now. A proof that is under way is finished first."""
        with self._lock:
            for proof in self._proofs.values():
                proof.hurry(now())
        self._wake()

    # Threads

    def _wake(self) -> None:
        """Wake an idle thread. If all are busy, see after `PATIENCE` whether to start another."""
        with self._lock:
            idle = self._idle_thread()
        if idle and (idle.started or idle is self.threads[0]):
            self._scheduler.launch(idle)
            idle.wake()
        else:
            self._scheduler.after(PATIENCE, self._get_help)

    def _idle_thread(self) -> StepThread | None:
        idle = (each for index, each in enumerate(self.threads) if index not in self._claimed)
        return next(idle, None)

    def _get_help(self) -> None:
        with self._lock:
            idle, due_at = self._idle_thread(), self._next_due()
        if not self._claimed or idle is None or due_at == math.inf:
            return  # a thread that finishes looks at the proofs itself
        if idle.started or due_at + PATIENCE <= now():
            self._scheduler.launch(idle)
            idle.wake()
        else:
            self._scheduler.after(due_at + PATIENCE - now(), self._get_help)

    def _step(self, index: int = 0) -> float | None:
        while not self.threads[index].stopped:
            for proof in list(self._proofs.values()):
                if proof.interrupt_at <= now():
                    proof.follower.interrupt()
            if not (batch := self._claim(index)):
                break
            try:
                self._run(batch)
            finally:
                with self._lock:
                    del self._claimed[index]
                    self._long_reads.discard(index)
        with self._lock:
            due_at = self._next_due()
        return None if due_at == math.inf else max(0.0, due_at - now())

    # Batches

    def _waiting(self) -> list[Proof]:
        """The proofs that a free thread could take."""
        self.forget_ended()
        claimed = {proof for batch in self._claimed.values() for proof in batch}
        waiting = [proof for proof in self._proofs.values() if proof not in claimed]
        if len(self._long_reads) < MAX_LONG_READS:
            return waiting
        return [proof for proof in waiting if not _is_long_read(proof)]

    def _next_due(self) -> float:
        times = [proof.due_at for proof in self._waiting()]
        return min([math.inf, *times, *(each.interrupt_at for each in self._proofs.values())])

    def _claim(self, index: int) -> list[Proof]:
        with self._lock:
            waiting = sorted(self._waiting(), key=lambda proof: proof.due_at)
            if not waiting or waiting[0].due_at > now():
                return []
            batch = self._claimed[index] = self._batch(waiting)
            if _is_long_read(batch[0]):
                self._long_reads.add(index)
        if len(batch) < len(waiting) and batch[0].phase is not Phase.JUDGE:
            self._scheduler.after(PATIENCE, self._get_help)
        return batch

    def _batch(self, waiting: list[Proof]) -> list[Proof]:
        """Return the proof that is due first, and the others that can share its request."""
        first = waiting[0]
        phase, link = first.phase, first.follower.link
        # Proofs that are nearly due start now. So they fall into step, and stay in one batch.
        until = now() + (self._period / 4 if phase is Phase.MARK else 0.0)
        alike = [
            proof
            for proof in waiting
            if proof.phase is phase and proof.follower.link is link and proof.due_at <= until
        ] or [first]
        if phase is Phase.MARK and not link.connection.has_one_revision:
            return alike[: link.connection.proof_batch]
        if phase is not Phase.CONFIRM:
            return alike
        batch, bulk = [first], first.follower.store.index.bulk
        if first.is_large:
            return batch
        for proof in [each for each in alike[1:] if not each.is_large]:
            bulk += proof.follower.store.index.bulk
            if len(batch) == link.connection.proof_batch or bulk > 2 * LARGE:
                break
            batch.append(proof)
        return batch

    # Requests

    def _run(self, batch: list[Proof]) -> None:
        request = {
            Phase.MARK: self._mark,
            Phase.JUDGE: self._judge,
            Phase.CONFIRM: self._confirm,
            Phase.LEAVE: self._leave,
        }
        try:
            request[batch[0].phase](batch)
        except Exception as exception:
            self._failed(batch, as_discovery_error(exception))

    def _mark(self, batch: list[Proof]) -> None:
        link = batch[0].follower.link
        targets = [proof.follower.target for proof in batch]
        cursors = [proof.follower.position.revision for proof in batch]
        asked = now()
        if link.connection.has_one_revision:
            revisions = [link.connection.probe(targets[0])] * len(batch)
        else:
            revisions = link.connection.probe_many(targets)
        pace, answered = jitter(self._period), now()
        for proof, cursor, revision in zip(batch, cursors, revisions, strict=True):
            proof.marked(Mark(asked, revision), cursor, pace, answered)
        if self._failover.has_better_than(link):  # the watches move there one by one
            for proof in batch:
                proof.follower.interrupt_by(answered + jitter(2 * self._period, spread=1.0))

    def _judge(self, batch: list[Proof]) -> None:
        moment = now()
        for proof in batch:
            proof.judge(moment)

    def _confirm(self, batch: list[Proof]) -> None:
        held = [(each.follower.target, each.follower.position) for each in batch]
        asked = now()
        revisions = batch[0].follower.link.connection.confirm_many(held)
        answered = now()
        for proof, (_, position), revision in zip(batch, held, revisions, strict=True):
            proof.confirmed(position, revision, asked, answered)

    def _leave(self, batch: list[Proof]) -> None:
        follower, retry_at = batch[0].follower, now() + jitter(self._period)
        self._failover.move_on(follower.link)
        try:
            self._failover.ask(lambda connection: connection.probe(follower.target))
        except Unavailable as error:
            for proof in batch:
                proof.follower.store.apply(Failed(error))
                proof.due_at = retry_at
            return
        except DiscoveryError:
            pass  # each watch will meet its own denial
        for proof in batch:
            proof.follower.end(Unavailable(proof.failure))

    def _failed(self, batch: list[Proof], error: DiscoveryError) -> None:
        followers = [proof.follower for proof in batch if not proof.follower.ended]
        if not followers:
            return
        if isinstance(error, Overloaded) and len(self._failover) == 1:
            for proof in batch:  # a new stream would only add to the load
                proof.follower.store.apply(Failed(error))
                proof.postpone(now() + max(self._period, min(error.retry_after or 0, MAX_DELAY)))
        elif isinstance(error, Unavailable):
            # All watches leave the endpoint together, or each would wait for a timeout of its own.
            for proof in list(self._proofs.values()):
                if proof.follower.link.endpoint == followers[0].link.endpoint:
                    proof.follower.store.apply(Failed(error))
                    proof.leave(str(error), now())
        elif len(batch) > 1:  # a denial may concern only one of them, so each half is tried
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
        else:
            followers[0].end(error)


def _is_long_read(proof: Proof) -> bool:
    return proof.phase is Phase.CONFIRM and proof.is_large
