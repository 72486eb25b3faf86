"""A process that listens all through a campaign, and forks a child on request."""

import contextlib
import subprocess
import sys

from tests.support.commands import running
from tests.support.waiting import eventually

PROGRAM = """
import logging, os, sys, time, discovery
logging.disable(logging.WARNING)
kept, client = [0, "starting"], discovery.Client(sys.argv[1], ttl=sys.argv[2])
if sys.argv[1].startswith("kubernetes"):
    watcher, number = client.watch_service("k"), lambda snapshot: snapshot["number"].meta["zone"]
else:
    watcher, number = client.watch_prefix("k/"), lambda snapshot: snapshot["k/number"]
watcher.subscribe(lambda change: kept.__setitem__(0, int(number(change.snapshot))))
watcher.subscribe_state(lambda status: kept.__setitem__(1, status.state.value))
while os.read(0, 1):
    if os.fork() == 0:
        while os.read(0, 1) == b"?":
            os.write(1, f"{kept[0]} {kept[1]}\\n".encode())
        os._exit(0)
    os.wait()
"""


class Forker:
    def __init__(self, keep, url, ttl):
        command = [sys.executable, "-W", "ignore", "-c", PROGRAM, url, str(ttl)]
        self._process = keep(running(command, stdin=subprocess.PIPE, stderr=None))

    @contextlib.contextmanager
    def child(self):
        """Gives a function for the number and the state that the child's listeners last heard."""
        self._send("f")
        try:
            self._ask()  # so it has been forked
            yield self._ask
        finally:
            self._send("x")

    def _ask(self):
        count = len(self._process.lines)
        self._send("?")
        number, state = eventually(lambda: self._process.lines[count:])[0].split()
        return int(number), state

    def _send(self, letter):
        self._process.stdin.write(letter)
        self._process.stdin.flush()
