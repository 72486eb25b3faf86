"""A forked child gets its own watches, and leaves its parent's things alone."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "support" / "forking.py"


@pytest.mark.parametrize("how", ["os.fork", "no hooks", "gevent"])
def test_forking_while_other_threads_hold_the_locks(real, name, how):
    command = [sys.executable, "-W", "ignore", PROGRAM, real.url, name, how]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, "Traceback" in result.stderr) == ("expired\n", False), result.stderr


@pytest.mark.parametrize("platform", [sys.platform, "one without MADV_WIPEONFORK"])
def test_a_child_knows_its_pid_although_no_hook_ran(platform):
    program = f"""
import ctypes, importlib, os, sys
from discovery._threads import process as _process
sys.platform = {platform!r}
importlib.reload(_process)
assert _process.current_pid() == os.getpid()
if ctypes.PyDLL(None).fork() == 0:
    os._exit(_process.KNOWN_PID[0] != 0 or _process.current_pid() != os.getpid())
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import os, sys, gevent, discovery
from waiting import eventually, throughout

client = discovery.Client("memory://")
watcher, store, heard = client.watch_service("web"), client.backend.store, []
def write(port):
    store.commit({f"/services/web/{n}": b"h%d:%d" % (n, port) for n in range(600)})
write(1)
watcher.select()
watcher.subscribe(heard.append)
eventually(lambda: heard)
write(2)
if sys.argv[1] == "select":
    eventually(lambda: len(heard) == 2)
    selecting = gevent.spawn(watcher.select)
    gevent.sleep(0)
    assert not selecting.dead
else:
    held = watcher._watch.get().store
    while held.index._versions["0"] == held.index._versions["599"]:
        gevent.sleep(0)
if os.fork() == 0:
    if sys.argv[1] == "select":
        selecting.join()
    eventually(lambda: watcher.select().port == 2, 3)
    write(3)
    eventually(lambda: watcher.select().port == 3, 3)
    throughout(0.2, lambda: [c.snapshot["0"].port for c in heard] in ([1, 2], [1, 2, 3]))
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("during", ["select", "commit"])
def test_a_greenlet_that_gave_way_to_a_fork_does_no_harm_in_the_child(during):
    command = [sys.executable, "-W", "ignore", "-c", UNDER_GEVENT, during]
    subprocess.run(command, cwd=PROGRAM.parent, check=True, timeout=30)
