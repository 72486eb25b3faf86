"""The parent's side of a helper process.

The two talk in lines of JSON over a socket, which is the helper's standard input. A command line
would show secrets to every user, and standard output is unsafe because any code may print to it.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._threads import now

POLL = 0.02
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # uWSGI does not ignore that signal


class Helper:
    def __init__(self, pid: int, channel: socket.socket) -> None:
        self._pid = pid
        self._channel = channel
        self._has_ended = False

    @property
    def is_running(self) -> bool:
        """Whether the child is running. This turns False as soon as a helper detaches."""
        if not self._has_ended:
            try:
                self._has_ended = os.waitpid(self._pid, os.WNOHANG)[0] != 0
            except ChildProcessError:  # gunicorn's master reaps every child
                self._has_ended = True
        return not self._has_ended

    def send(self, message: object, timeout: float) -> None:
        self._channel.settimeout(timeout)
        self._channel.sendall(json.dumps(message).encode() + b"\n", NO_SIGPIPE)

    def await_reply(self, timeout: float, give_up: Callable[[], bool] = lambda: False) -> Any:
        """Return what the helper gives to `send_reply`, or else raise `ChildProcessError`."""
        line, deadline = b"", now() + timeout
        self._channel.settimeout(POLL)
        with contextlib.suppress(ConnectionError):
            while now() < deadline and not give_up():
                with contextlib.suppress(TimeoutError):
                    if not (part := self._channel.recv(65536)):
                        break
                    if (line := line + part).endswith(b"\n"):
                        return json.loads(line)
        raise ChildProcessError("its process did not start")

    def stop(self, patience: float) -> None:
        """Send the helper SIGTERM, and wait up to `patience` seconds for it to exit."""
        self._signal(signal.SIGTERM)
        deadline = now() + patience
        while self.is_running and now() < deadline:
            time.sleep(POLL)

    def close(self) -> None:
        """Close the socket, and kill the helper unless it has exited or detached."""
        self._channel.close()
        self._signal(signal.SIGKILL)
        if not self._has_ended:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
        self._has_ended = True

    def _signal(self, number: int) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


class Launcher:
    """Starts helpers with the environment and working directory from when the launcher was made."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._cwd = "/"
        with contextlib.suppress(FileNotFoundError):
            self._cwd = os.getcwd()

    def start(
        self,
        entry: str,
        arguments: Mapping[str, object],
        *,
        output: int | None = None,
        passing: int | None = None,
        detach: bool = False,
    ) -> Helper:
        """Start a process that calls `entry`, which is `module:function`. Raises `OSError`.

        What the helper prints goes to the descriptor `output`, and `passing` becomes its descriptor
        3. With `detach`, the helper does not stay this process's child.
        """
        order = {
            "arguments": arguments,
            "cwd": self._cwd,
            "path": [os.path.join(self._cwd, each) for each in sys.path if isinstance(each, str)],
            "last_descriptor": 2 if passing is None else 3,
            "detach": detach,
        }
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            descriptors = [theirs.fileno(), output, output, passing]
            helper = Helper(self._spawn(entry, descriptors), ours)
            on_failure.callback(helper.close)
            with contextlib.suppress(ConnectionError):  # it has died, and so will not reply
                helper.send(order, timeout=15)
            on_failure.pop_all()
        return helper

    def _spawn(self, entry: str, descriptors: list[int | None]) -> int:
        """Start boot.py in a new interpreter, and return its pid.

        Unlike `subprocess`, this never forks, so no fork hook runs and no memory is copied.
        """
        pairs = [(ours, theirs) for theirs, ours in enumerate(descriptors) if ours is not None]
        actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in pairs]
        command = [_python(), str(Path(__file__).with_name("boot.py")), entry]
        return os.posix_spawn(command[0], command, self._environment, file_actions=actions)


def send_reply(value: object) -> None:
    """Send a reply from a helper to its parent. Do nothing if the parent is gone."""
    with contextlib.suppress(OSError):
        os.write(0, json.dumps(value).encode() + b"\n")


def _python() -> str:
    """Find Python. Under uWSGI or mod_wsgi, `sys.executable` is the server or outside the venv."""
    own = Path(sys.executable or "")
    is_python = own.name.lower().startswith(("python", "pypy"))
    usual = Path(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    if is_python and (own.is_relative_to(sys.prefix) or not usual.exists()):
        return str(own)
    return str(usual)
