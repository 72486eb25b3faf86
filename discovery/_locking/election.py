"""Leader election: a lock that is contended for in the background, and whose holder has a name."""

import logging
import math
import threading
from collections.abc import Callable

import attrs

from .._model import Closed, DiscoveryError, Unavailable, as_discovery_error, check_callable
from .._threads import (
    Audience,
    Backoff,
    Process,
    StateListener,
    StepThread,
    Subscription,
    closes_aside,
    now,
)
from .claim import Claim
from .keeper import LockKeeper
from .tenure import valid_until

log = logging.getLogger("discovery")

CLOSE_TIMEOUT = 0.6


@attrs.frozen(kw_only=True)
class Leadership:
    """The state of an election, as passed to its listeners. The fields are those of `Election`."""

    is_leader: bool = False
    leader: str | None = None
    token: int | None = None


class Election:
    """A candidate in a leader election, or an observer of one. See `Client.election`.

    A candidate campaigns in the background until it is closed, and again after each loss. The
    properties are computed when read. An election belongs to the process that made it: in a forked
    child, reading `is_leader`, `token` or `leader` raises `Closed`.
    """

    def __init__(self, name: str, candidate: str | None, keepers: Callable[[], LockKeeper]) -> None:
        self._name = name
        self._value = None if candidate is None else candidate.encode()
        self._keepers = keepers
        self._keeper = keeper = keepers()
        self._audience = Audience()
        self._process = Process()
        self._backoff = Backoff(reset_after=keeper.ttl, longest=keeper.ttl / 4)
        self._lock = threading.RLock()
        self._listeners: dict[object, StateListener[Leadership]] = {}
        self._told = Leadership()
        self._error: DiscoveryError | None = None
        self._claim = Claim(name, None, keeper.ttl, None)  # for a client that is closed meanwhile
        self._thread = StepThread(f"election {name!r}", self._step, self._resign)
        keeper.add_thread(self._thread)
        self._claim = keeper.claim(name, self._value, self._notify)
        self._error = keeper.scheduler.launch(self._thread)

    @property
    def is_leader(self) -> bool:
        return self.token is not None

    @property
    def token(self) -> int | None:
        """The fencing token, which rises with each new leader. None unless this candidate leads."""
        self._require_own_process()
        return self._claim.token

    @property
    def leader(self) -> str | None:
        """The leader's name. None if there is none, or if nothing has been confirmed for `ttl`."""
        self._require_own_process()
        return self._leadership().leader

    @property
    def last_error(self) -> DiscoveryError | None:
        """The error that prevents campaigning or observing now, such as `AccessDenied`, or None."""
        return self._forked() if self._process.inherited else self._error

    def subscribe(self, listener: Callable[[Leadership], object]) -> Subscription:
        """Call `listener` with the current `Leadership`, and again whenever that changes."""
        check_callable(listener, "a listener")
        self._require_own_process()
        if self._thread.stopped:
            raise Closed(f"the election {self._name!r} is closed: make a new one")
        entry: StateListener[Leadership] = StateListener(listener)
        with self._lock:
            self._listeners[entry] = entry
        self._notify()

        def cancel() -> None:
            entry.cancel()
            self._listeners.pop(entry, None)

        return self._audience.subscribe(cancel, self._tell_of_fork)

    @closes_aside
    def close(self) -> None:
        """Stop leading and campaigning. Another candidate takes over at once."""
        self._audience.dismiss()
        if not self._process.inherited:
            self._thread.stop()
            self._claim.end("the election was closed")
            self._notify()
            deadline = now() + CLOSE_TIMEOUT
            self._thread.join(deadline)
            self._keeper.await_gone(self._claim, deadline)

    def __enter__(self) -> "Election":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Election {self._name!r}, led by {self._leadership().leader!r}>"

    def _forked(self) -> Closed:
        return Closed(
            f"the election {self._name!r} was made before this process was forked, and only its"
            " parent takes part. Make it after the fork, as in gunicorn's post_worker_init."
        )

    def _require_own_process(self) -> None:
        if self._process.inherited:
            raise self._forked()

    def _tell_of_fork(self) -> None:
        """Tell a forked child's listeners that it does not lead, whatever the parent told them."""
        log.warning("%s", self._forked())
        self._audience.dismiss()
        for listener in list(self._listeners.values()):
            listener.copy().tell(Leadership(), Leadership(), self._keepers().pool)

    def _leadership(self) -> Leadership:
        claim = self._claim
        viewed_at, view, tenure = claim.viewed_at, claim.view, claim.tenure
        if tenure.ended or not (view and view.holder):
            return Leadership()
        name = view.holder.value.decode(errors="backslashreplace")
        if tenure.token is not None:
            return Leadership(is_leader=True, leader=name, token=tenure.token)
        known = now() < viewed_at + claim.ttl and view.holder.session != tenure.session
        return Leadership(leader=name if known else None)

    def _notify(self) -> None:
        """Tell the listeners of any change. It also runs on a timer, so a loss is never late."""
        with self._lock:
            before, current = self._told, self._leadership()
            self._told, claim = current, self._claim
            for listener in list(self._listeners.values()):
                listener.tell(current, current, self._keeper.pool)
        if current.leader is not None:
            if current.is_leader:
                expires_at = valid_until(claim.tenure, claim.ttl)
            else:
                expires_at = claim.viewed_at + claim.ttl
            self._keeper.scheduler.after(expires_at - now(), self._notify)
        if current.is_leader and not before.is_leader:
            log.info("leading the election %r", self._name)
        elif before.is_leader and not (current.is_leader or self._thread.stopped):
            log.warning("no longer leading the election %r: %s", self._name, claim.tenure.ended)

    def _step(self) -> float:
        keeper = self._keeper
        try:
            if reason := self._claim.tenure.ended:
                self._notify()
                keeper.leave(self._claim, reason, wait=False)
                self._claim = keeper.claim(self._name, self._value, self._notify)
            if not self._thread.stopped:
                claim = self._claim
                keeper.refresh(claim)
                self._error = None
                self._backoff.succeeded(now())
                self._notify()
                if claim.view and not claim.tenure.ended:
                    keeper.wait(claim, claim.view.changes, math.inf)
        except Exception as exception:
            before, self._error = self._error, as_discovery_error(exception)
            closing = self._thread.stopped or keeper.closed
            if type(before) is not type(self._error) and not closing:
                log.warning("the election %r: %s", self._name, self._error)
            self._notify()  # it may have won just before the error
            delay = self._backoff.failed(now())
            return delay if isinstance(self._error, Unavailable) else max(delay, keeper.ttl / 4)
        return 0.0

    def _resign(self) -> None:
        self._audience.dismiss()
        self._keeper.scheduler.cancel(self._notify)
        self._keeper.leave(self._claim, "the election was closed", wait=False)
