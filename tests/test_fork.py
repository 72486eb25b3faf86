"""A forked child gets its own watches, and leaves its parent's things alone."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "support" / "forking.py"


@pytest.mark.parametrize("how", ["os.fork", "no hooks", "gevent"])
def test_forking_while_other_threads_hold_the_locks(real, name, how):
    command = [sys.executable, "-W", "ignore", PROGRAM, real.url, name, how]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, "Traceback" in result.stderr) == ("expired\n", False), result.stderr


@pytest.mark.parametrize("platform", [sys.platform, "one without MADV_WIPEONFORK"])
def test_a_child_knows_its_pid_although_no_hook_ran(platform):
    program = f"""
import ctypes, importlib, os, sys
from discovery import _process
sys.platform = {platform!r}
importlib.reload(_process)
assert _process.current_pid() == os.getpid()
if ctypes.PyDLL(None).fork() == 0:
    os._exit(_process.KNOWN_PID[0] != 0 or _process.current_pid() != os.getpid())
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)
