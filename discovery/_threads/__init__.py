"""What background work is built from: the clock, backoff, threads, a scheduler and a pool.

`process.py` is the only module of the library that detects a fork.
"""

from .backoff import MAX_DELAY, Backoff, jitter
from .clock import deadline_after, now
from .closing import closes_aside
from .condition import Condition
from .forks import Audience
from .logs import await_log, handle_log_record
from .notifier import StateListener, StateNotifier
from .pool import CallbackPool, call_listener
from .process import KNOWN_PID, PerProcess, Process, at_fork
from .scheduler import Scheduler
from .streams import may_write
from .subscription import Subscription
from .thread import StepThread, start_thread

__all__ = [
    "KNOWN_PID",
    "MAX_DELAY",
    "Audience",
    "Backoff",
    "CallbackPool",
    "Condition",
    "PerProcess",
    "Process",
    "Scheduler",
    "StateListener",
    "StateNotifier",
    "StepThread",
    "Subscription",
    "at_fork",
    "await_log",
    "call_listener",
    "closes_aside",
    "deadline_after",
    "handle_log_record",
    "jitter",
    "may_write",
    "now",
    "start_thread",
]
