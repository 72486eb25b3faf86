"""The one clock, by which ages are measured and timers are set."""

import functools
import math
import sys
import time
from collections.abc import Callable

from .._model import parse_seconds

if sys.platform == "linux":
    # Unlike time.monotonic, this one runs on while the machine is suspended.
    now: Callable[[], float] = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    now = functools.partial(time.monotonic)


def deadline_after(timeout: object) -> float:
    """Return the time at which a caller's `timeout` ends, or infinity for None."""
    return math.inf if timeout is None else now() + parse_seconds("timeout", timeout)
