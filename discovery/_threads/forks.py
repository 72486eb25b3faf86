"""Keeps listeners working in a forked child, even if the child never calls the library."""

import contextlib
import inspect
import logging
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._model import Unavailable
from .process import at_fork, patched_gevent
from .subscription import Subscription
from .thread import start_thread

log = logging.getLogger("discovery")

SETTLE = 0.5  # seconds. By then a child has called exec, closed its descriptors or loaded gevent.

_resumes: dict[object, Callable[[], object]] = {}


class Audience:
    """The subscriptions to one object, each with a function that restarts it after a fork."""

    def __init__(self) -> None:
        self._tokens: set[object] = set()

    def subscribe(self, cancel: Callable[[], object], resume: Callable[[], object]) -> Subscription:
        self._tokens.add(token := object())
        _resumes[token] = resume
        _hook_into_uwsgi()

        def leave() -> None:
            cancel()
            self._forget(token)

        return Subscription(leave)

    def dismiss(self) -> None:
        """Forget all subscriptions, because what they listen to is closed."""
        for token in list(self._tokens):
            self._forget(token)

    def _forget(self, token: object) -> None:
        self._tokens.discard(token)
        _resumes.pop(token, None)


def _resume_if(*, patched: bool) -> None:
    if bool(patched_gevent()) is not patched:
        return
    for resume in set(_resumes.copy().values()):
        with contextlib.suppress(Unavailable):  # no thread can start; the next use reports that
            resume()


def _resume_soon() -> None:
    """Restart whatever has listeners, `SETTLE` seconds after a fork.

    Once gevent has patched a process, only its main thread may start the library's work. A gunicorn
    worker patches after the fork, so both a greenlet and a thread are set up, and only one acts.
    """

    def on_a_thread() -> None:
        time.sleep(SETTLE)
        _resume_if(patched=False)
        if not patched_gevent():
            return
        if not gevent:
            log.warning(
                "listeners are not called in this process until it reads their watcher's status,"
                " because gevent was first imported after the fork. Import it before forking."
            )
        never.acquire()  # never return: after patching, `threading` would fail to end this thread

    if not _resumes:
        return
    if gevent := sys.modules.get("gevent"):
        gevent.spawn_later(SETTLE, _resume_if, patched=True)
    if not patched_gevent():
        (never := threading.Lock()).acquire()
        with contextlib.suppress(Unavailable):
            start_thread("fork", on_a_thread)


def _after_fork() -> None:
    # A child that runs a `preexec_fn` is about to exec, and a thread can make parts of that fail.
    caller = (frame := inspect.currentframe()) and frame.f_back
    if not (caller and caller.f_globals.get("__name__") == "subprocess"):
        _resume_soon()


class _UwsgiHook:
    """Our `post_fork_hook` for uWSGI, which runs no Python fork hooks. It calls the app's first."""

    def __init__(self, previous: Callable[[], object] | None) -> None:
        self._previous = previous

    def __call__(self) -> None:
        if self._previous:
            self._previous()
        _resume_soon()


def _hook_into_uwsgi() -> None:
    uwsgi: Any = sys.modules.get("uwsgi")
    if uwsgi and not isinstance(previous := getattr(uwsgi, "post_fork_hook", None), _UwsgiHook):
        uwsgi.post_fork_hook = _UwsgiHook(previous)


at_fork(after_in_child=_after_fork)
