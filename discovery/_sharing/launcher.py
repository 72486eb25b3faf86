"""Starting a relay that belongs to no worker."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._threads import PerProcess, StepThread, now
from .address import NO_SIGPIPE, RelayAddress

MAX_LOG_BYTES = 2**21
POLL = 0.02

_starting: PerProcess[dict[Path, object]] = PerProcess(lambda parent: {})


class Launcher:
    """Starts a relay in the environment and working directory that the client was made in."""

    def __init__(
        self, address: RelayAddress, script: Path, url: str, options: Mapping[str, str]
    ) -> None:
        self.address = address
        self._script = script
        self._url = url
        self._options = options
        self._environment = dict(os.environ)
        self._cwd = "/"
        with contextlib.suppress(FileNotFoundError):
            self._cwd = os.getcwd()

    @contextlib.contextmanager
    def lock(self, path: Path) -> Iterator[bool]:
        """Say whether it is this client's turn to start the relay for the socket at `path`."""
        # Unlike flock, lockf does not pass to a forked child. But it excludes no other thread.
        starting, turn = _starting.get(), object()
        if starting.setdefault(path, turn) is not turn:
            yield False
            return
        try:
            with open(path.with_suffix(".lock"), "ab", opener=_private) as file:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    locked = True
                except (BlockingIOError, PermissionError):
                    locked = False
                yield locked
        finally:
            del starting[path]

    def launch(self, path: Path, thread: StepThread, deadline: float) -> None:
        """Return once the relay listens or `thread` is stopped. Raise `OSError` if it does not."""
        log = path.with_suffix(".log")
        order = {
            "url": self._url,
            "options": {**self._options, "share": str(path.parent)},
            "log": str(log),
            "cwd": self._cwd,
            "path": [os.path.abspath(each) for each in sys.path if isinstance(each, str)],
        }
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = self._spawn(theirs.fileno(), log)
            try:
                # A command line would show the secrets to every user.
                ours.settimeout(max(POLL, deadline - now()))
                ours.sendall(json.dumps(order).encode() + b"\n", NO_SIGPIPE)
                while not _reap(child) and now() < deadline and not thread.stopped:
                    thread.pause(POLL)
                ready = _await_byte(ours, thread, deadline)
            except ConnectionError:
                ready = False
            finally:
                _end(child)
        if not (ready or thread.stopped):
            raise ChildProcessError(f"it did not start: see {log}")

    def _spawn(self, stdin: int, log: Path) -> int:
        """Unlike `subprocess`, this never forks: no fork hook runs, and no memory is copied."""
        with open(log, "ab", opener=_private) as output:
            if output.tell() > MAX_LOG_BYTES:  # from relays that died before they could rotate
                output.truncate(0)
            actions = [
                (os.POSIX_SPAWN_DUP2, stdin, 0),
                (os.POSIX_SPAWN_DUP2, output.fileno(), 1),
                (os.POSIX_SPAWN_DUP2, output.fileno(), 2),
            ]
            command = [_python(), str(self._script)]
            return os.posix_spawn(command[0], command, self._environment, file_actions=actions)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _python() -> str:
    """Under uWSGI and mod_wsgi, `sys.executable` is the server, or is outside the venv."""
    own = Path(sys.executable or "")
    is_python = own.name.lower().startswith(("python", "pypy"))
    usual = Path(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    if is_python and (own.is_relative_to(sys.prefix) or not usual.exists()):
        return str(own)
    return str(usual)


def _await_byte(sock: socket.socket, thread: StepThread, deadline: float) -> bool:
    sock.settimeout(POLL)
    while now() < deadline and not thread.stopped:
        with contextlib.suppress(TimeoutError):
            return bool(sock.recv(1, socket.MSG_PEEK))
    return False


def _reap(child: int) -> bool:
    """Whether the child has ended. It does as soon as it has forked the relay."""
    try:
        return os.waitpid(child, os.WNOHANG)[0] != 0
    except ChildProcessError:  # gunicorn's master reaps every child
        return True


def _end(child: int) -> None:
    if not _reap(child):
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
