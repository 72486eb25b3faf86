"""The script that starts each helper process. It reads its order, a line of JSON, from stdin.

It is run by its path, so that it has left its parent before it spends time on imports. A helper
exits only with 0 or 1: some gunicorn releases halt when any child exits with 3 or 4.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys
from typing import Any


def read_order() -> dict[str, Any]:
    """Read the order's line and nothing after it, since the helper may go on reading."""
    line = b""
    with socket.socket(fileno=os.dup(0)) as parent:
        parent.setblocking(True)  # a parent under gevent passes a non-blocking socket
        while not line.endswith(b"\n") and (ahead := parent.recv(65536, socket.MSG_PEEK)):
            line += parent.recv(ahead.find(b"\n") + 1 or len(ahead))
    order: dict[str, Any] = json.loads(line)
    return order


def leave_parent(last_descriptor: int) -> None:
    """Leave the parent's process session, and drop its sockets, pipes and signal settings."""
    os.setsid()
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > last_descriptor:
            with contextlib.suppress(OSError):  # one of them was the listing's own
                os.close(descriptor)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # meant for the web server
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def main() -> None:
    order = read_order()
    leave_parent(order["last_descriptor"])
    if order["detach"] and os.fork():
        os._exit(0)
    try:
        os.chdir(order["cwd"])
    except OSError:  # the directory matters only for relative paths, which fail in the parent too
        os.chdir("/")
    # The application's folder may have an email.py or a random.py, so Python's own come first.
    own = [os.path.dirname(os.__file__), *(each for each in sys.path if "lib-dynload" in each)]
    sys.path[:] = dict.fromkeys([*own, *order["path"]])
    module, _, function = sys.argv[1].partition(":")
    getattr(importlib.import_module(module), function)(**order["arguments"])


if __name__ == "__main__":
    main()
