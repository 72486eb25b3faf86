"""A worker's connection for the relay's proofs. When it ends, so do its watches' connections."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .._threads import now
from .channel import Channel
from .protocol import AskTime, ProtocolError, Report, Reports, Subject, Time, Welcome

GOOD_CLOCK = 0.02  # seconds; the clocks are compared again until the error is at most this

OnReport = Callable[[Report | None], None]


class Control:
    """The connection to one relay, from its welcome until it is lost.

    The relay may be in another time namespace, so its clock is compared with ours. The comparison
    assumes that the relay read its clock as soon as it was asked, which can only overstate an age.
    """

    def __init__(self, path: Path, channel: Channel, welcome: Welcome, asked: float) -> None:
        self.path = path
        self.welcome = welcome
        self.failure: Exception | None = None
        """The error that ended the connection, or None while it lasts."""
        self._channel = channel
        self._lock = threading.RLock()
        self._watches: dict[Channel, tuple[Subject, OnReport]] = {}
        self._offset, self._clock_error = -math.inf, math.inf
        self._compare_clocks(Time(asked, welcome.at))

    def local(self, relay_time: float) -> float:
        """Convert a time on the relay's clock to this process's, erring on the early side."""
        return relay_time + self._offset

    @contextlib.contextmanager
    def attached(self, channel: Channel, subject: Subject, listener: OnReport) -> Iterator[None]:
        """Pass the subject's reports to `listener`. Interrupt `channel` if the relay is lost."""
        with self._lock:
            self._watches[channel] = subject, listener
            if self.failure:
                channel.interrupt()
        try:
            yield
        finally:
            with self._lock:
                del self._watches[channel]

    def next_reports(self) -> Reports:
        """Wait for the relay's next reports, and hand them to the watches."""
        while isinstance(message := self._channel.receive(), Time):
            self._compare_clocks(message)
        if not isinstance(message, Reports):
            raise ProtocolError(f"it sent a {type(message).__name__} instead of reports")
        if self._clock_error > GOOD_CLOCK:
            self._channel.send(AskTime(now()))
        reports = {report.subject: report for report in message.watches}
        with self._lock:
            watches = list(self._watches.values())
        for subject, listener in watches:
            listener(reports.get(subject))
        return message

    def end(self, failure: Exception) -> Exception:
        """Interrupt all connections to the relay. Return the first failure, the root cause."""
        with self._lock:
            self.failure = self.failure or failure
            for channel in (self._channel, *self._watches):
                channel.interrupt()
            return self.failure

    def _compare_clocks(self, time: Time) -> None:
        self._offset = max(self._offset, time.asked - time.at)
        self._clock_error = min(self._clock_error, now() - time.asked)
