"""Starting the command with all that this process inherited, and nothing that Python added."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import click

from discovery.toolkit import printable

from .family import signal_groups

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
LEADER_LIFE = 10.0  # a stand-in group leader is needed only until the command joins its group


class Inheritance:
    """The signal mask and ignored signals of this process. Create it before changing either."""

    def __init__(self) -> None:
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        ignored = {each for each in CATCHABLE if signal.getsignal(each) is signal.SIG_IGN}
        self.ignored = ignored - {signal.SIGPIPE, signal.SIGXFSZ}  # Python ignores these itself


def spawn(
    command: Sequence[str],
    variables: Mapping[str, str],
    inherited: Inheritance,
    prepare: Callable[[], None],
) -> tuple[int, int]:
    """Start the command in a new process group, and return its pid and the group's id.

    The child calls `prepare` before `exec`. A group's leader cannot call `setsid`, so the command
    leads its group only if this process leads its own. Otherwise a short-lived stand-in is the
    leader. If the command cannot be run, this process exits with 126 or 127, as a shell does.
    """
    leader = 0
    if os.getpgrp() != os.getpid():
        if (leader := _fork()) == 0:
            time.sleep(LEADER_LIFE)
            os._exit(0)
        os.setpgid(leader, leader)
    reader, writer = os.pipe()
    if (pid := _fork()) == 0:
        try:
            os.setpgid(0, leader)
            prepare()
            _execute(command, _environment(variables), inherited)
        except OSError as error:
            os.write(writer, b"%d" % (error.errno or errno.ENOENT))
        finally:
            os._exit(127)
    os.close(writer)
    with open(reader, "rb") as outcome:
        number = outcome.read()
    if leader:
        dismiss(leader)
    if number:
        _exit_for(command[0], int(number))
    return pid, leader or pid


def guard(find_groups: Callable[[], set[int]], patience: float | None) -> int:
    """Start a process that ends the groups from `find_groups` if this process is killed.

    It sends SIGTERM, and SIGKILL after `patience` seconds unless that is None. Pass the returned
    pid to `dismiss` when the guard is not needed any more.
    """
    reader, _ = os.pipe()  # this process never closes the other end
    if (pid := _fork()) == 0:
        try:
            os.setsid()  # out of reach of what kills the wrapper's group. Signals stay blocked.
            _close_all_but(reader)
            os.read(reader, 1)
            signal_groups(groups := find_groups(), signal.SIGTERM)
            signal_groups(groups, signal.SIGCONT)
            if patience is not None:
                time.sleep(patience)
                signal_groups(groups, signal.SIGKILL)
        finally:
            os._exit(0)
    os.close(reader)
    return pid


def dismiss(child: int) -> None:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def _fork() -> int:
    """Fork. The child starts with all signals blocked, so that no inherited handler runs in it."""
    mask, pid = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE), None
    try:
        with warnings.catch_warnings():  # the child needs no lock that another thread may hold
            warnings.simplefilter("ignore", DeprecationWarning)
            return (pid := os.fork())
    finally:
        if pid != 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _close_all_but(kept: int) -> None:
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {kept}:
        with contextlib.suppress(OSError):  # `listdir` has closed its own descriptor already
            os.close(descriptor)


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    environment = {**os.environ, **variables}
    for name in ("LISTEN_PID", "WATCHDOG_PID"):  # systemd names the process that it means in these
        if environment.get(name) == str(os.getppid()):
            environment[name] = str(os.getpid())
    with contextlib.suppress(OSError):  # in the C locale, as under cron, Python sets LC_CTYPE
        lines = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        for name, _, value in (line.partition("=") for line in lines):
            if name == "LC_CTYPE":
                environment[name] = value
    return environment


def _execute(command: Sequence[str], environment: dict[str, str], inherited: Inheritance) -> None:
    ignored: Collection[int] = inherited.ignored
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, inherited.mask)
    try:
        if not command[0]:
            raise FileNotFoundError
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        script = shutil.which(command[0]) or command[0]  # no `#!`: run it as cron's shell would
        os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], environment)


def _exit_for(program: str, number: int) -> NoReturn:
    # A folder in PATH that may not be searched makes a missing command look forbidden.
    is_unknown = "/" not in program and not shutil.which(program, os.F_OK)
    reason = "there is no such command" if is_unknown else os.strerror(number)
    click.echo(printable(f"Error: cannot run {program!r}: {reason}"), err=True)
    sys.exit(127 if is_unknown or number == errno.ENOENT else 126)
