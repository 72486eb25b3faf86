"""Running this process out of threads or descriptors."""

import contextlib
import resource
import threading
from unittest import mock


@contextlib.contextmanager
def no_threads(named="discovery-"):
    """Threads whose names start so cannot be started. It gives the names of those that failed."""
    start, failed = threading.Thread.start, []

    def refuse(thread):
        if not thread.name.startswith(named):
            return start(thread)
        failed.append(thread.name)
        raise RuntimeError("can't start new thread")

    with mock.patch.object(threading.Thread, "start", refuse):
        yield failed


@contextlib.contextmanager
def no_descriptors():
    """For the whole process. Those that are open keep working."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
