"""Running a command: withdrawing it before it is stopped, or stopping it when a lock is lost."""

import contextlib
import ctypes
import math
import os
import queue
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import click

from discovery.toolkit import printable

STOPPING = (signal.SIGTERM, signal.SIGINT)
FORWARDED = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH", "SIGTTIN", "SIGTTOU")
POLL = 0.05
_PR_SET_PDEATHSIG = 1


class Supervisor:
    def __init__(self, command: Sequence[str], **variables: str) -> None:
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler
        forwarded = [getattr(signal, name) for name in FORWARDED] if command else []
        for number in (*STOPPING, *forwarded):
            signal.signal(number, lambda number, frame: self._signals.put(number))
        self._child = _start(command, variables) if command else None

    def run(self, withdraw: Callable[[], None], drain: float) -> int:
        """Return the command's exit status, as a shell would."""
        stopping: int | None = None
        stop_at = math.inf
        while self._child is None or self._child.poll() is None:
            with contextlib.suppress(queue.Empty):
                number = self._signals.get(timeout=POLL)
                if number not in STOPPING:
                    self._send(number)
                elif stopping is None:
                    withdraw()
                    stopping, stop_at = number, time.monotonic() + drain
                else:  # asked twice: wait no longer
                    stopping, stop_at = number, time.monotonic()
            if stopping is not None and time.monotonic() >= stop_at:
                if self._child is None:
                    return 0
                self._send(stopping)
                stop_at = math.inf
        withdraw()
        return self._status()

    def run_while(self, allowed: Callable[[], bool], patience: float) -> int | None:
        """Return None if the command had to be stopped.

        A script's children do its work, so signals go to its whole process group, and what is left
        of that is stopped at the end. Ctrl-Z is ignored, since it would pause only this process.
        """
        assert self._child
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        try:
            while self._child.poll() is None:
                if not allowed():
                    return None
                with contextlib.suppress(queue.Empty):
                    self._signal_group(self._signals.get(timeout=POLL))
            return self._status()
        finally:
            self._stop_group(patience)

    def _stop_group(self, patience: float) -> None:
        assert self._child
        deadline, number = time.monotonic() + patience, int(signal.SIGTERM)
        while self._signal_group(number) and number != signal.SIGKILL:
            time.sleep(POLL)
            self._child.poll()
            number = 0 if time.monotonic() < deadline else signal.SIGKILL
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)

    def _signal_group(self, number: int) -> bool:
        """Signal the command's process group, and say whether any process in it was reached."""
        assert self._child
        try:
            os.killpg(self._child.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _status(self) -> int:
        assert self._child
        return status if (status := self._child.returncode) >= 0 else 128 - status

    def _send(self, number: int) -> None:
        if self._child is not None:
            self._child.send_signal(number)


def _start(command: Sequence[str], variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        # In a session of its own, so that Ctrl-C reaches it only after the withdrawal.
        return subprocess.Popen(
            command, env=os.environ | variables, start_new_session=True, preexec_fn=_end_with_parent
        )
    except OSError as error:
        # A folder in PATH that may not be searched makes a missing command look forbidden.
        is_unknown = "/" not in command[0] and not shutil.which(command[0], os.F_OK)
        reason = "there is no such command" if is_unknown else error.strerror
        click.echo(printable(f"Error: cannot run {command[0]!r}: {reason}"), err=True)
        sys.exit(127 if is_unknown or isinstance(error, FileNotFoundError) else 126)


def _end_with_parent() -> None:
    """Without this, a kill -9 of the wrapper would leave the command holding its port."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
