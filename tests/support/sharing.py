"""Workers in processes of their own, and waiting for a watch to go one way or the other."""

import socket
import subprocess
import sys

from discovery import State

from .commands import running
from .waiting import PATIENCE, TTL, eventually

WORKER = """
import sys, discovery
client = discovery.Client(sys.argv[1], share=sys.argv[2], ttl=sys.argv[3])
watcher = client.watch_prefix(sys.argv[4])
print("loaded", flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Worker:
    """It has `client` and `watcher`, which it starts when it is first asked about them."""

    def __init__(self, keep, url, folder, prefix, ttl=TTL, before="", **options):
        command = [sys.executable, "-c", before + WORKER, url, str(folder), str(ttl), prefix]
        self.process = keep(running(command, stdin=subprocess.PIPE, stderr=None, **options))
        self._asked = 1

    def tell(self, expression):
        self._asked += 1
        self.process.stdin.write(expression + "\n")
        self.process.stdin.flush()

    def answer(self):
        eventually(lambda: len(self.process.lines) >= self._asked, 2 * PATIENCE)
        return self.process.lines[-1].strip()

    def ask(self, expression):
        self.tell(expression)
        return self.answer()

    def is_shared(self):
        return self.ask("(s := watcher.status).shared and s.state.value") == "live"


def goes(watcher, way, within=PATIENCE):
    """Wait until the watcher is LIVE and well, "shared" or "direct"."""

    def there():
        status = watcher.status
        well = status.state is State.LIVE and status.last_error is None
        return well and status.shared == (way == "shared")

    try:
        eventually(there, within)
    except AssertionError:
        raise AssertionError(f"not {way} within {within:g} s: {watcher.status}") from None


def dial(host):
    (path,) = host.folder.glob("*.sock")
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(PATIENCE)
    sock.connect(str(path))
    return sock
