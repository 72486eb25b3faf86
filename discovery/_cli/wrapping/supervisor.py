"""Passes signals on to a command, and ensures that none of its processes outlives the wrapper."""

import contextlib
import math
import os
import queue
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from .job import Job
from .spawn import CATCHABLE, Inheritance

POLL = 0.05
LINGER = 1.0  # seconds for processes that the command leaves behind, such as `tee`, to end
PATIENCE = 10.0  # seconds between SIGTERM and SIGKILL for those processes

_STOPPING = {signal.SIGTERM, signal.SIGINT}
_FOR_ALL = {*_STOPPING, signal.SIGQUIT}  # sent to the whole job, as a script won't pass them on
_OWN_NAMES = "SIGSEGV SIGBUS SIGFPE SIGILL SIGTRAP SIGSYS SIGPIPE SIGXFSZ SIGXCPU"
_OWN = {getattr(signal, name) for name in _OWN_NAMES.split()}  # the wrapper's own: not passed on


class Supervisor:
    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        foreground: bool = False,
        patience: float | None = None,
    ) -> None:
        """Start the command, if there is one. `Job` describes the options."""
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler
        inherited = Inheritance()
        taken = CATCHABLE - _OWN if command else _STOPPING
        self._stopping = _STOPPING - inherited.ignored  # the command will probably ignore it too
        for number in taken:
            signal.signal(number, lambda number, frame: self._signals.put(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, taken)
        self._patience = patience
        self._job = None
        if command:
            self._job = Job(command, variables, inherited, foreground=foreground, patience=patience)
        self._stop: int | None = None
        self._stop_at = math.inf
        self._was_told_to_stop = self._had_terminal = False

    def run(
        self,
        *,
        allowed: Callable[[], bool] = lambda: True,
        withdraw: Callable[[], object] = lambda: None,
        drain: float = 0.0,
    ) -> bool:
        """Wait until the command and all its processes have ended, and pass signals on to them.

        If `allowed()` turns false, end them and return False. On SIGTERM or SIGINT, call
        `withdraw`, and pass the signal on `drain` seconds later. `withdraw` is also called when the
        command ends. Without a command, wait only for that signal and the drain.
        """
        job = self._job
        try:
            while job is None or job.returncode is None:
                if not allowed():
                    return self._end_all(self._patience or 0.0)
                if job:
                    job.resume()
                self._take_signal(withdraw, drain)
                if job is None and self._was_told_to_stop:
                    return True
            withdraw()
            # After a signal to stop, what a script has started may take its time to clean up.
            give_up_at = math.inf if self._was_told_to_stop else time.monotonic() + LINGER
            kill_at = give_up_at + PATIENCE
            while job.signal_all(0):
                if not allowed():
                    return self._end_all(self._patience or 0.0)
                if time.monotonic() >= kill_at:
                    self._end_all(0.0)
                    break
                if time.monotonic() >= give_up_at:
                    give_up_at = math.inf
                    job.signal_all(signal.SIGTERM)
                self._take_signal(withdraw, 0.0)
            return True
        finally:
            self._had_terminal = job is not None and job.close()

    def exit(self) -> NoReturn:
        """Exit with the command's status, or with 128 + n if signal n ended the command."""
        code = (self._job.returncode if self._job else None) or 0
        if code == -signal.SIGINT:  # a shell ends a loop or a script only if it sees this signal
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(0 if self._had_terminal else os.getpid(), signal.SIGINT)
        sys.exit(code if code >= 0 else 128 - code)

    def _take_signal(self, withdraw: Callable[[], object], drain: float) -> None:
        with contextlib.suppress(queue.Empty):
            number = self._signals.get(timeout=POLL)
            if number not in self._stopping:
                self._pass_on(number)
            elif self._stop is None:
                withdraw()
                self._stop, self._stop_at = number, time.monotonic() + drain
            else:  # asked twice: wait no longer
                self._stop, self._stop_at = number, time.monotonic()
        if self._stop is not None and time.monotonic() >= self._stop_at:
            self._stop_at, self._was_told_to_stop = math.inf, True
            self._pass_on(self._stop)
        if self._job:
            self._job.reap()

    def _pass_on(self, number: int) -> None:
        if (job := self._job) is None or number == signal.SIGCHLD:
            return
        if number == signal.SIGTSTP:
            job.suspend()
        elif number in (signal.SIGTTIN, signal.SIGTTOU) and job.take_back_terminal():
            os.killpg(os.getpgrp(), signal.SIGCONT)  # a pager in our pipeline wants the terminal
        elif number in _FOR_ALL:
            job.signal_all(number)
        else:
            job.signal_command(number)

    def _end_all(self, patience: float) -> bool:
        assert self._job
        self._job.signal_all(signal.SIGTERM)
        for number, seconds in [(signal.SIGCONT, patience), (signal.SIGKILL, 1.0)]:
            deadline, is_left = time.monotonic() + seconds, self._job.signal_all(number)
            while is_left and (left := deadline - time.monotonic()) > 0:
                time.sleep(min(POLL, left))
                self._job.reap()
                is_left = self._job.signal_all(0)
        return False
