"""Making gRPC safe to use in a child that is forked while the parent is watching.

gRPC prepares for a fork only if no thread is inside it, and a watch always is. Left alone, about
one child in three aborts. So before a fork all calls are made to leave, and streams start again
afterwards from where they were.

In the child, gRPC starts its threads again at once. `subprocess` then closes every descriptor, and
a thread that only now comes to poll aborts the child. So the child waits until they all sleep.
That cannot help with `user=` or `group=`, which run no hook, and whose system call wakes them.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from discovery.toolkit import Process, at_fork

log = logging.getLogger("discovery")

FINISH_WITHIN = 0.25  # for a healthy server's reply
LEAVE_WITHIN = 0.5
SETTLE_WITHIN = 0.25


class ActiveCall:
    """A call that is inside gRPC. `abort` closes its channel."""

    def __init__(self, abort: Callable[[], None]) -> None:
        self.paused = False
        self._abort = abort
        self._cancel: Callable[[], object] | None = None

    def note_stream(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel

    def make_way(self, waited: float) -> None:
        """A stream is cancelled at once. A request gets a moment to finish."""
        if self._cancel:
            self.paused = True
            self._cancel()
        elif waited > FINISH_WITHIN:
            self._abort()


class ForkBarrier:
    """Keeps calls out of gRPC during a fork.

    It uses no lock, because a child could inherit one that is held, and because a lock that is
    made at import may predate gevent's patches.
    """

    def __init__(self) -> None:
        self._calls: set[ActiveCall] = set()
        self._forks: list[None] = []  # a counter whose append and pop are atomic
        self._process: Process | None = None

    @contextlib.contextmanager
    def inside(self, abort: Callable[[], None]) -> Iterator[ActiveCall]:
        if self._process is None or self._process.inherited:
            self._enter_process()
        call = ActiveCall(abort)
        self._calls.add(call)
        while self._forks:
            self._calls.discard(call)
            time.sleep(0.002)
            self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.discard(call)

    def before_fork(self) -> None:
        self._forks.append(None)
        started = time.monotonic()
        while self._calls and (waited := time.monotonic() - started) < LEAVE_WITHIN:
            for call in list(self._calls):
                call.make_way(waited)
            time.sleep(0.001)

    def after_fork_in_parent(self) -> None:
        self._forks.pop()

    def after_fork_in_child(self) -> None:
        if self._process is not None:
            _wait_for_other_threads_to_sleep()
        self._reset()

    def _reset(self) -> None:
        self._calls, self._forks, self._process = set(), [], None

    def _enter_process(self) -> None:
        if self._process is not None and self._process.inherited:
            log.warning(
                "this process was forked without Python's hooks from one that was using etcd, so"
                " gRPC may hang or abort. Under uWSGI, use --lazy-apps, or read from no watcher"
                " while the app is imported."
            )
            self._reset()
        self._process = Process()


def _wait_for_other_threads_to_sleep() -> None:
    """This needs Linux's /proc. It does not sleep itself, since that would run other greenlets."""
    deadline, calm = time.monotonic() + SETTLE_WITHIN, 0
    with contextlib.suppress(OSError):
        while calm < 3 and time.monotonic() < deadline:
            stats = (Path(task, "stat").read_bytes() for task in Path("/proc/self/task").iterdir())
            awake = sum(stat.rpartition(b")")[2].split()[0] != b"S" for stat in stats)
            calm = calm + 1 if awake <= 1 else 0
            os.sched_yield()


fork_barrier = ForkBarrier()
at_fork(
    before=fork_barrier.before_fork,
    after_in_parent=fork_barrier.after_fork_in_parent,
    after_in_child=fork_barrier.after_fork_in_child,
)
