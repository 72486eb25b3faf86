"""Running a command: withdrawing it before it is stopped, or stopping it when a lock is lost."""

import contextlib
import ctypes
import math
import os
import queue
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
        """Pass all signals on. Return None if the command had to be stopped."""
        assert self._child
        while self._child.poll() is None:
            if not allowed():
                self._stop(self._child, patience)
                return None
            with contextlib.suppress(queue.Empty):
                self._send(self._signals.get(timeout=POLL))
        return self._status()

    def _stop(self, child: "subprocess.Popen[bytes]", patience: float) -> None:
        """Its whole process group, since a script's children do its work."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGTERM)
            while time.monotonic() < deadline:
                child.poll()
                os.killpg(child.pid, 0)  # this raises once the group is empty
                time.sleep(POLL)
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()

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
        click.echo(printable(f"Error: cannot run {command[0]!r}: {error.strerror}"), err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _end_with_parent() -> None:
    """Without this, a kill -9 of the wrapper would leave the command holding its port."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
