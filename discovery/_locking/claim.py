"""One session's attempt at a lock: its requests, and its wait for a change."""

import math
import threading
from collections.abc import Callable

from .._model import HistoryGone, Prefix, SessionExpired, Unavailable
from .._threads import Process, now
from ..backend import Connection, LockView, Stream
from . import tenure as rules
from .tenure import Tenure


class Claim:
    """One session's attempt at a lock. With None as its value it only observes, with no session.

    Only one thread at a time may make its requests. Any thread may read it or end it.
    """

    def __init__(self, name: str, value: bytes | None, ttl: float, spare: Tenure | None) -> None:
        """The claim reuses the session of `spare`, a released claim's tenure, if that is given."""
        self.name = name
        self.ttl = ttl
        self.process = Process()
        self.view: LockView | None = None
        self.viewed_at = -math.inf
        self.interrupt_at = math.inf
        self.is_in_doubt = False
        """Whether a write has gone unanswered, and so may still land."""
        self._value = value
        self._lock = threading.RLock()  # guards `_stream`
        self._ended: dict[None, str] = {}  # `setdefault` keeps the first reason
        self._tenure = Tenure(spare.session, spare.renewed_at) if spare else Tenure("", -math.inf)
        self._stream: Stream | None = None
        self._hurried = False

    @property
    def tenure(self) -> Tenure:
        """The current tenure. Reading it takes no mutex, so a signal handler cannot deadlock."""
        if self.process.inherited:
            return rules.ended(self._tenure, "it belongs to the parent process")
        tenure = rules.as_of(self._tenure, now(), self.ttl)
        if tenure.ended:  # noted for good, even if a renewal is being stored just now
            self._ended.setdefault(None, tenure.ended)
        return tenure._replace(ended=self._ended[None]) if self._ended else tenure

    @property
    def token(self) -> int | None:
        """The fencing token, or None unless the lock is held."""
        tenure = self.tenure
        return None if tenure.ended else tenure.token

    @property
    def due_at(self) -> float:
        """The time at which `refresh` should next be called."""
        if self._hurried:
            return -math.inf
        if self._value is None:
            return self.viewed_at + self.ttl / 4
        return rules.renewal_at(self._tenure, self.ttl)

    def refresh(self, connection: Connection) -> None:
        """Read the lock's state from the registry, and contend for it or renew it as needed."""
        self._hurried, sent, tenure = False, now(), self.tenure
        if self._value is not None and not tenure.session:
            session = connection.open_lock_session(self.ttl)
            tenure = self._change(lambda old: old._replace(session=session, renewed_at=sent))
            if tenure.ended:  # whoever ended it found no session to close
                connection.close_session(session)
                return
        try:
            sent, view = now(), self._look(connection, tenure)
            self.view, self.viewed_at = view, sent
            self._change(lambda old: rules.after_view(old, view, now(), self.ttl))
            # The quorum read comes first. An etcd leader that has been deposed still answers
            # renewals, until a read makes it find out.
            if tenure.session and not self.tenure.ended and now() >= self.due_at:
                connection.renew_session(tenure.session)
                self._change(lambda old: rules.after_renewal(old, sent, now(), self.ttl))
                self._change(lambda old: rules.after_view(old, view, now(), self.ttl))
        except SessionExpired:
            self.end("its session has expired, or was revoked")

    def wait(
        self, connection: Connection, target: Prefix, until: float, set_timer: Callable[[], None]
    ) -> None:
        """Block until the target changes, a refresh is due, or `until`."""
        assert self.view
        until = min(until, self.due_at, now() + self.view.retry_after)
        if until <= now():
            return
        stream = self._stream = connection.follow_lock(target, self.view.revision)
        try:
            if not stream.end_within(until - now()):
                self.interrupt_at = until
                set_timer()
            if not (self.tenure.ended or self._hurried):
                next(iter(stream), None)
        except HistoryGone:
            pass
        except Unavailable:
            if self._stream is stream:
                raise
        finally:
            self.interrupt()

    def interrupt(self) -> None:
        with self._lock:
            stream, self._stream, self.interrupt_at = self._stream, None, math.inf
        if stream:
            stream.close()

    def hurry(self) -> None:
        self._hurried = True
        self.interrupt()

    def end(self, reason: str) -> Tenure:
        """End the claim for good, and return the tenure as it was before."""
        before = self.tenure
        self._ended.setdefault(None, reason)
        self.interrupt()
        return before

    def backdate(self, seconds: float) -> None:
        self.viewed_at -= seconds
        self._change(lambda old: old._replace(renewed_at=old.renewed_at - seconds))

    def _look(self, connection: Connection, tenure: Tenure) -> LockView:
        in_line = tenure.token is not None or (self.view is not None and self.view.queued)
        if self._value is None or in_line:
            view = connection.view_lock(self.name, tenure.session or None)
            is_ours = view.holder is not None and view.holder.session == tenure.session
            if self._value is None or tenure.token is not None or view.queued or is_ours:
                return view
        before, self.is_in_doubt = self.is_in_doubt, True
        view = connection.contend(self.name, self._value, tenure.session)
        self.is_in_doubt = before
        return view

    def _change(self, rule: Callable[[Tenure], Tenure]) -> Tenure:
        self._tenure = rule(self.tenure)
        return self.tenure
