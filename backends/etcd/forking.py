"""Making gRPC safe to use in a child that is forked while the parent is watching.

gRPC prepares for a fork only if no thread is inside it, and a watch always is. Left alone, about
one child in three aborts. So before a fork all calls are made to leave, and streams start again
afterwards from where they were.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator

log = logging.getLogger("discovery")

FINISH_WITHIN = 0.25  # for a healthy server's reply
LEAVE_WITHIN = 0.5


class Visit:
    """One call's stay inside gRPC. `cancel` is set if it is a stream."""

    def __init__(self, abort: Callable[[], None]) -> None:
        self.abort = abort
        self.cancel: Callable[[], object] | None = None
        self.evicted = False


class Turnstile:
    """It has no lock, which a fork could catch, or which gevent might not have patched."""

    def __init__(self) -> None:
        self._visits: set[Visit] = set()
        self._forks: list[None] = []
        self._pid: int | None = None

    @contextlib.contextmanager
    def inside(self, abort: Callable[[], None]) -> Iterator[Visit]:
        if self._pid != os.getpid():
            self._enter_process()
        visit = Visit(abort)
        self._visits.add(visit)
        while self._forks:
            self._visits.discard(visit)
            time.sleep(0.002)
            self._visits.add(visit)
        try:
            yield visit
        finally:
            self._visits.discard(visit)

    def before_fork(self) -> None:
        self._forks.append(None)
        started = time.monotonic()
        while self._visits and (waited := time.monotonic() - started) < LEAVE_WITHIN:
            for visit in list(self._visits):
                if visit.cancel:
                    visit.evicted = True
                    visit.cancel()
                elif waited > FINISH_WITHIN:
                    visit.abort()
            time.sleep(0.001)

    def after_fork_in_parent(self) -> None:
        self._forks.pop()

    def after_fork_in_child(self) -> None:
        self._visits, self._forks, self._pid = set(), [], None

    def _enter_process(self) -> None:
        if self._pid is not None:
            log.warning(
                "this process was forked without Python's hooks from one that was using etcd, so"
                " gRPC may hang or abort. Under uWSGI, use --lazy-apps, or read from no watcher"
                " while the app is imported."
            )
            self.after_fork_in_child()
        self._pid = os.getpid()


turnstile = Turnstile()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=turnstile.before_fork,
        after_in_parent=turnstile.after_fork_in_parent,
        after_in_child=turnstile.after_fork_in_child,
    )
