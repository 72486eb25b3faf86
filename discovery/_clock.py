"""The clock by which ages are measured."""

import functools
import sys
import time
from collections.abc import Callable

Clock = Callable[[], float]

if sys.platform == "linux":
    # Unlike time.monotonic, this one runs on while the machine is suspended.
    now: Clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    now = time.monotonic
