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
