"""Checking a server whose health page waits in line behind its traffic."""

import concurrent.futures
import threading
import time
from collections.abc import Callable

from discovery import Check

WAIT = 2.0  # seconds that each round of the check waits for an answer
TIMEOUT = 30.0  # seconds until one request is given up
RECENTLY = 5.0  # a server that has finished a request within this many seconds is just busy


class HealthPage:
    """A check that fetches a health page, and tolerates a server that is too busy to answer.

    While no answer comes, the last result stands, provided that the server still finishes other
    requests. Only one fetch is under way at a time, so checks do not lengthen the server's queue.
    """

    def __init__(self, url: str, finished_at: Callable[[], float]) -> None:
        self._fetch = Check.http(url, timeout=TIMEOUT).probe
        self._finished_at = finished_at
        self._answer: concurrent.futures.Future[object] | None = None
        self._has_passed = False

    def __call__(self) -> bool:
        if self._answer is None:
            answer: concurrent.futures.Future[object] = concurrent.futures.Future()
            threading.Thread(
                target=self._ask, args=[answer], name="discovery-check", daemon=True
            ).start()
            self._answer = answer
        if concurrent.futures.wait([self._answer], WAIT).done:
            error, self._answer = self._answer.exception(), None
            if not isinstance(error, TimeoutError):
                self._has_passed = error is None
                if error:
                    raise error
                return True
        if self._has_passed and time.monotonic() - self._finished_at() < RECENTLY:
            return True
        raise TimeoutError(f"its health page has not answered within {WAIT:g} s")

    def _ask(self, answer: concurrent.futures.Future[object]) -> None:
        try:
            answer.set_result(self._fetch())
        except Exception as error:
            answer.set_exception(error)
