"""A running command, with all the processes that it has started."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence

from .family import groups_below, signal_groups
from .spawn import Inheritance, dismiss, guard, spawn
from .terminal import Terminal

_PR_SET_CHILD_SUBREAPER = 36
_FOR_THE_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class Job:
    """The command and its descendants, which the wrapper controls as a shell controls a job.

    The job has its own process group, so that a signal to the wrapper's group reaches it only once.
    It gets the terminal when it first uses it, or from the start if `foreground` is set.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        inherited: Inheritance,
        *,
        foreground: bool,
        patience: float | None,
    ) -> None:
        """Start the command.

        If the wrapper is killed, the job gets SIGTERM, and SIGKILL `patience` seconds later.
        """
        self.returncode: int | None = None
        """The exit status, once the command has ended. It is negative if a signal ended it."""
        self._terminal = terminal = Terminal()
        if sys.platform == "linux":  # adopt the command's orphans, so that they can still be found
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._wants_terminal = foreground and terminal.is_free()
        self._is_paused, self._suspended_at = False, -math.inf
        self._session = os.getsid(0)
        self._others = {os.getpgrp(), *groups_below(os.getpid(), [self._session])}
        """Groups outside the job: the wrapper's, and those of children from before its `exec`."""
        try:
            self.pid, self._group = spawn(command, variables, inherited, self._take_terminal)
        except BaseException:
            if self._wants_terminal:
                terminal.give_to(os.getpgrp())
            raise
        self._guard: int | None = guard(lambda: self._groups(self.pid), patience)

    def reap(self) -> None:
        """Reap each child that has ended, orphans too, and react if the command was stopped."""
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if os.WIFSTOPPED(status):
                    if pid == self.pid:
                        self._stopped(os.WSTOPSIG(status))
                elif pid == self.pid:
                    self.returncode = os.waitstatus_to_exitcode(status)
                elif pid == self._guard:
                    self._guard = None

    def suspend(self) -> None:
        """Pass on Ctrl-Z, but only in a terminal's foreground, where a user can resume the job."""
        if any(map(self._terminal.is_with, (os.getpgrp(), self._group))):
            self._suspended_at = time.monotonic()
            self.signal_all(signal.SIGTSTP)

    def resume(self) -> None:
        """Continue the job if it is paused, and give it the terminal if it wants that."""
        if self._is_paused:
            # As with a shell's `fg`, SIGCONT discards a Ctrl-Z that comes just after the job gets
            # the terminal. The groups are found first, since that is slow and would widen the gap.
            self._is_paused, groups = False, self._groups(os.getpid())
            if self._wants_terminal and self._terminal.is_with(os.getpgrp()):
                self._terminal.give_to(self._group)
            signal_groups(groups, signal.SIGCONT)

    def signal_command(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(PermissionError):
                os.kill(self.pid, number)

    def signal_all(self, number: int) -> bool:
        """Signal all the job's processes, and return whether any is left. Signal 0 only checks."""
        return signal_groups(self._groups(os.getpid()), number)

    def close(self) -> bool:
        """End the guard process and take back the terminal. Return whether the job had it."""
        if self._guard:
            dismiss(self._guard)
        return self.take_back_terminal()

    def take_back_terminal(self) -> bool:
        """Move the terminal from the job to the wrapper. Return whether the job had it."""
        if had_terminal := self._terminal.is_with(self._group):
            self._terminal.give_to(os.getpgrp())
        return had_terminal

    def _take_terminal(self) -> None:
        if self._wants_terminal:
            self._terminal.give_to(os.getpgrp())

    def _stopped(self, number: int) -> None:
        if number == signal.SIGSTOP or not self._terminal.exists:  # the sender will continue it
            return
        self._is_paused = True
        self._wants_terminal |= number in _FOR_THE_TERMINAL
        if time.monotonic() - self._suspended_at < 1.0:  # Ctrl-Z wins over a SIGTTIN or SIGTTOU
            number, self._suspended_at = signal.SIGTSTP, -math.inf
        elif number in _FOR_THE_TERMINAL and self._terminal.is_with(os.getpgrp()):
            return
        # The shell must see this job stop. Nothing renews a lock meanwhile, so nothing may run.
        self.signal_all(signal.SIGSTOP)
        self.take_back_terminal()
        handler = signal.signal(number, signal.SIG_DFL)
        os.killpg(os.getpgrp(), number)
        signal.signal(number, handler)

    def _groups(self, ancestor: int) -> set[int]:
        """Return the job's process group, and those that programs such as `timeout` make.

        A daemon has its own process session, and is left out. If the command itself has made a
        group or a process session, that has the command's pid as its id, and is included.
        """
        below = groups_below(ancestor, [self._session, self.pid])
        return {self._group, self.pid, *below} - self._others
