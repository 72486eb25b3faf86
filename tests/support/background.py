"""Work that goes on while a test does something else."""

import contextlib
import threading
import time


@contextlib.contextmanager
def repeating(work, pause=0.001, limit=90.0):
    """Call `work(n)` on a thread until the block ends. Its first error fails the test."""
    done, errors, calls = threading.Event(), [], []
    deadline = time.monotonic() + limit

    def run():
        try:
            while not done.wait(pause) and time.monotonic() < deadline:
                calls.append(work(len(calls)))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="background")
    thread.start()
    try:
        yield calls
    finally:
        done.set()
        thread.join()
        if errors:
            raise errors[0]
    assert calls
