"""A gunicorn worker's side of its server's registration."""

import ctypes
import mmap
import os
import signal
import time
from collections.abc import Callable
from typing import Any

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


class Slate(ctypes.Structure):
    """Memory that one worker shares with its master. Times are those of `time.monotonic`."""

    _fields_ = (
        ("has_booted", ctypes.c_bool),
        ("may_stop", ctypes.c_bool),  # the master has told the worker to stop
        ("held_signal", ctypes.c_int),  # a signal to stop from someone else, which is held back
        ("held_at", ctypes.c_double),
        ("finished_at", ctypes.c_double),  # when it last finished a request without a 5xx
    )


def give_slate(worker: Any) -> None:
    """Give the worker its shared memory. The master calls this before it forks the worker."""
    worker.discovery_slate = Slate.from_buffer(mmap.mmap(-1, ctypes.sizeof(Slate)))


def slate_of(worker: Any) -> Slate | None:
    return getattr(worker, "discovery_slate", None)


def report_to_master(worker: Any) -> None:
    """Make the worker note on its slate each request that ends, and its first heartbeat.

    Only that heartbeat counts as having booted. When this hook runs, an ASGI worker has yet to run
    the app's start-up, which may fail, and to set its signal handlers.
    """
    if getattr(worker, "discovery_reports", False):  # `install` may be called several times
        return
    worker.discovery_reports = True
    slate, notify, post_request = worker.discovery_slate, worker.notify, worker.cfg.post_request

    def report_and_notify() -> None:
        if not slate.has_booted:
            _leave_stopping_to_master(worker, slate)
            slate.has_booted = True
        notify()

    def note_request(worker: Any, request: Any, environ: Any, response: Any) -> None:
        if not str(getattr(response, "status", "") or 500).startswith("5"):
            slate.finished_at = time.monotonic()
        post_request(worker, request, environ, response)

    worker.notify = report_and_notify
    worker.cfg.set("post_request", note_request)


def _leave_stopping_to_master(worker: Any, slate: Slate) -> None:
    """Make the worker hold back a signal to stop, unless the signal comes from the master.

    systemd and Ctrl-C signal every process at once, but the master must first withdraw. It then
    stops all workers after the drain, or finds that only this one was meant and signals it again.
    """

    def holding(number: int, handler: Callable[..., object]) -> Callable[..., None]:
        def handle(*arguments: object) -> None:
            if slate.may_stop or os.getppid() != worker.ppid:
                handler(*arguments)
            elif not slate.held_signal:
                slate.held_at, slate.held_signal = time.monotonic(), number

        return handle

    for number in STOPPING:
        if hasattr(worker, "handle_exit_signal"):  # gunicorn's ASGI worker: asyncio takes signals
            is_quick = number != signal.SIGTERM
            handler = worker.handle_quit_signal if is_quick else worker.handle_exit_signal
            worker.loop.add_signal_handler(number, holding(number, handler))
        elif callable(handler := signal.getsignal(number)):
            signal.signal(number, holding(number, handler))
    signal.siginterrupt(signal.SIGTERM, False)  # gunicorn's setting, which `signal.signal` resets
