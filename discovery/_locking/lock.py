"""A lock that excludes all processes and threads that use the same registry."""

import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Callable

from .._model import ConfigError, LockError, LockLost, Unavailable, client_closed
from .._threads import Backoff, Condition, PerProcess, Process, deadline_after, now
from ..backend import Holder
from .claim import Claim
from .keeper import LockKeeper

log = logging.getLogger("discovery")

MAX_BACKOFF = 0.5
LONG_WAIT = 1.0  # a shorter wait for a lock is not logged


class _Turn:
    """Which thread of this process is using a `Lock` object, and its claim once it has the lock."""

    def __init__(self) -> None:
        self.changed = Condition()
        self.thread: threading.Thread | None = None
        self.holding: tuple[LockKeeper, Claim] | None = None


class Lock:
    """A lock that excludes other threads and processes through the registry. See `Client.lock`.

    Threads may share one `Lock` object, and then take turns. It is not re-entrant. Leaving a `with`
    block raises `LockLost` if the lock was lost inside it.
    """

    def __init__(self, name: str, keeper: Callable[[], LockKeeper]) -> None:
        self._name = name
        self._keeper = keeper
        self._turns: PerProcess[_Turn] = PerProcess(lambda parent: _Turn())
        self._taken_in: Process | None = None

    @property
    def held(self) -> bool:
        """Whether this object holds the lock now.

        This turns False before anyone else can get the lock, unless the lock is deleted or revoked
        from outside.
        """
        holding = self._turns.get().holding
        return holding is not None and holding[1].token is not None

    @property
    def token(self) -> int | None:
        """The fencing token: a number that rises with each acquisition, or None if not acquired.

        It keeps its value until `release`, even if the lock has been lost.
        """
        holding = self._turns.get().holding
        return holding[1].tenure.token if holding else None

    def acquire(self, timeout: float | None = None) -> bool:
        """Wait for the lock. Return False if someone else still has it after `timeout` seconds.

        Raises `Unavailable` if the registry has not answered by then.
        """
        deadline, turn = deadline_after(timeout), self._turns.get()
        if turn.thread is threading.current_thread():
            if self.held:
                raise LockError(f"this thread holds the lock {self._name!r} already")
            with contextlib.suppress(LockError):
                self.release()
        me = threading.current_thread()
        try:
            with turn.changed:
                if not turn.changed.wait_until(lambda: turn.thread in (None, me), deadline):
                    return False
                turn.thread = me
            keeper = self._keeper()
            if claim := self._wait_in_line(keeper, deadline):
                turn.holding, self._taken_in = (keeper, claim), claim.process
                keeper.keep(claim)
            return claim is not None
        except BaseException:  # such as Ctrl-C, just after the lock was won
            if turn.thread is me and turn.holding:
                self._release()
            raise
        finally:
            if turn.thread is me and turn.holding is None:
                self._pass_on(turn)

    def release(self) -> bool:
        """Release the lock. Return False if it had already been lost."""
        return self._release() is None

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        forked = self._taken_in is not None and self._taken_in.inherited
        if self._turns.get().holding is None and (exc_type or forked):
            return  # a forked child that leaves its parent's block has nothing to release
        if (reason := self._release()) and exc_type is None:
            raise LockLost(f"the lock {self._name!r} was lost while it was in use: {reason}")

    def __repr__(self) -> str:
        return f"<Lock {self._name!r}, {'held' if self.held else 'not held'}>"

    def _release(self) -> str | None:
        """Release the lock. Return the reason if it had already been lost, and otherwise None."""
        turn = self._turns.get()
        with turn.changed:
            holding, turn.holding = turn.holding, None
        if holding is None:
            raise LockError(f"the lock {self._name!r} has not been acquired in this process")
        keeper, claim = holding
        try:
            return keeper.leave(claim, "it was released", wait=True)
        finally:
            self._pass_on(turn)

    def _pass_on(self, turn: _Turn) -> None:
        with turn.changed:
            turn.thread = None
            turn.changed.notify_all()

    def _wait_in_line(self, keeper: LockKeeper, deadline: float) -> Claim | None:
        """Queue behind this client's other threads, then contend for the lock in the registry.

        A thread whose time runs out in the queue still asks once, since the lock may be free.
        """
        line, place = keeper.line(self._name), object()
        try:
            line.wait(place, deadline)
            return self._contend(keeper, deadline, on_queued=lambda: line.leave(place))
        finally:
            line.leave(place)

    def _contend(
        self, keeper: LockKeeper, deadline: float, on_queued: Callable[[], None]
    ) -> Claim | None:
        """Return a claim that holds the lock, or None at the deadline.

        `on_queued` is called if the registry queues waiters itself, and has queued this claim.
        """
        value = f"{socket.gethostname()}:{Process().pid}".encode(errors="replace")
        backoff = Backoff(reset_after=0.0, longest=MAX_BACKOFF)
        complained = is_in_overtime = False
        claim = keeper.claim(self._name, value)
        log_at = now() + LONG_WAIT
        try:
            while True:
                try:
                    keeper.refresh(claim)
                    if claim.token is not None:
                        return claim
                    if claim.view and claim.view.is_abandoned and not is_in_overtime:
                        deadline = max(deadline, now() + claim.view.retry_after)
                        is_in_overtime = True
                    if claim.tenure.ended:
                        keeper.leave(claim, "it was replaced", wait=False)
                        claim = keeper.claim(self._name, value)
                    elif now() >= deadline:
                        keeper.leave(claim, "the wait was given up", wait=True)
                        return None
                    elif claim.view:
                        if claim.view.queued:
                            on_queued()
                        if claim.view.holder and now() >= log_at:
                            holder = claim.view.holder.value.decode(errors="replace")
                            log.info("waiting for the lock %r, which %r holds", self._name, holder)
                            log_at = math.inf
                        keeper.wait(claim, claim.view.turn, deadline)
                except Unavailable as error:
                    if keeper.closed:
                        raise client_closed() from None
                    if now() >= deadline:
                        raise
                    if not complained:
                        log.warning("waiting for the lock %r: %s", self._name, error)
                    complained = True
                    time.sleep(max(0.0, min(backoff.failed(now()), deadline - now())))
        except BaseException:
            keeper.leave(claim, "the wait was given up", wait=False)
            raise


def fence_of(lock: Lock) -> tuple[str, Holder]:
    """Return the name and the holder that a fenced write must find, or raise a `LockError`."""
    if not isinstance(lock, Lock):
        raise ConfigError(f"lock= takes a lock from client.lock(name), not {lock!r}")
    name, turn = lock._name, lock._turns.get()  # noqa: SLF001
    # Only the acquiring thread may write. Another might write under a later acquisition.
    if (holding := turn.holding) is None or turn.thread is not threading.current_thread():
        raise LockError(f"the lock {name!r} has not been acquired by this thread")
    if (tenure := holding[1].tenure).ended or tenure.token is None:
        raise LockLost(f"nothing was written, because the lock {name!r} was lost: {tenure.ended}")
    return name, Holder(tenure.session, tenure.token, b"")
