"""The script that a worker runs to start the host's relay. Its order comes on standard input.

It is run by its path, so that it has left the worker before it spends time on imports. It exits
only with 0 or 1: some gunicorn releases halt when any child exits with 3 or 4.
"""

import contextlib
import json
import os
import signal
import sys
from typing import Any

LOG_FORMAT = "[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s"
LOG_BYTES = 2**20


def detach() -> None:
    """Keep nothing of the worker's: no session, socket, pipe, parent or signal."""
    os.setsid()
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):  # one of them was the listing's own
                os.close(descriptor)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # meant for the web server
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if os.fork():
        os._exit(0)


def serve(order: dict[str, Any]) -> None:
    try:
        os.chdir(order["cwd"])
    except OSError:  # it only matters for relative paths, which the worker cannot open either
        os.chdir("/")
    sys.path[:] = order["path"]
    import logging.handlers

    from discovery._client.sharing import open_relay
    from discovery._model import DiscoveryError, Refused

    handler = logging.handlers.RotatingFileHandler(
        order["log"], maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace"
    )
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, handlers=[handler])
    try:
        try:
            server = open_relay(order["url"], order["options"], order["log"])
        except Refused:  # another relay was quicker, and will do as well
            server = None
        with contextlib.suppress(OSError):  # the worker may be gone
            os.write(0, b"\0")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        if server:
            server.run()
    except DiscoveryError as error:
        logging.getLogger("discovery").warning("leaving: %s", error)
        sys.exit(1)


if __name__ == "__main__":
    os.umask(0o077)
    os.set_blocking(0, True)  # a worker under gevent passes a non-blocking socket
    detach()
    serve(json.loads(sys.stdin.buffer.readline()))
