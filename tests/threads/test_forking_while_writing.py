"""A child can write to stderr, although it was forked while a background thread did so."""

import textwrap

import pytest

from tests.support.commands import python

PROLOGUE = """
import io, logging, os, signal, sys, threading, time

before_forking = []  # as another library's hooks, which run after ours
os.register_at_fork(before=lambda: [hook() for hook in before_forking])

import discovery
from discovery.testing import MemoryRegistry

class SlowPipe(io.FileIO):
    def write(self, data):
        if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
            writing.set()
            time.sleep(0.1)
        return super().write(data)

def say(*arguments):
    print("hello", file=sys.stderr)
    return True

def warn():
    logging.getLogger("discovery").warning("hello")

def fork():
    if os.fork() == 0:
        signal.alarm(10)
        say()
        os._exit(0)
    assert os.wait()[1] == 0, "the child hung"

parent, writing = os.getpid(), threading.Event()
sys.stderr = io.TextIOWrapper(io.BufferedWriter(SlowPipe(2, "w")), line_buffering=True)
client = (registry := MemoryRegistry()).client(ttl=1)
"""

WRITERS = {
    "a warning of a watch": """
        registry.put("app/n", "bad")
        (config := client.watch_config("app/", parse=lambda texts: int(texts["n"]))).status
    """,
    "a warning that is handled later": 'discovery._threads.start_thread("scheduler", warn)',
    "a warning on a thread of the application": """
        registry.add("api", "host:1")
        balancer = discovery.Balancer(client.watch_service("api"), eject_after=1)
        threading.Thread(target=balancer.attempt(balancer.select()).fail).start()
    """,
    "a listener": """
        registry.put("key", "value")
        client.watch_prefix("key").subscribe(say)
    """,
    "a state listener": 'client.watch_prefix("key").subscribe_state(logging.warning)',
    "an election's listener": 'client.election("job", "me").subscribe(say)',
    "a check": 'client.register(discovery.Instance("api", "host", 1), check=say)',
    "parse": '(config := client.watch_config("app/", parse=say)).status',
    "decode": """
        registry.add("api", "host:1")
        custom = registry.client(decode=lambda *record: say() and None)
        (watcher := custom.watch_service("api")).status
    """,
}


def run(*parts):
    python("\n".join([PROLOGUE, *map(textwrap.dedent, parts), "os._exit(0)"]))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_fork_waits_for_what_is_being_written(writer):
    run(WRITERS[writer], "assert writing.wait(30)", "fork()")


def test_a_listener_that_is_due_waits_for_a_fork_that_has_begun_and_then_runs():
    program = """
        registry.put("key", "value")
        (watcher := client.watch_prefix("key")).wait_ready()
        before_forking.append(lambda: (watcher.subscribe(say), writing.wait(0.3)))
        fork()
        assert writing.wait(30)
    """
    run(program)


@pytest.mark.parametrize("work", ["time.sleep(0.01)", "warn()"])
def test_a_listener_that_never_returns_does_not_prevent_a_fork(work):
    program = f"""
        def for_ever(status):
            called.set()
            while True:
                {work}

        called = threading.Event()
        logging.getLogger("discovery").addHandler(logging.NullHandler())
        client.watch_prefix("key").subscribe_state(for_ever)
        assert called.wait(30)
        fork()
    """
    run(program)


def test_neither_a_listener_that_forks_nor_its_childs_log_waits_for_itself():
    program = """
        def listener(status):
            if os.fork() == 0:
                signal.alarm(10)
                other = threading.Thread(target=warn)
                other.start()
                other.join()
                os._exit(0)
            statuses.append(os.wait()[1])

        from waiting import eventually
        discovery._threads.guard.MAX_WAIT, statuses = 600, []
        client.watch_prefix("key").subscribe_state(listener)
        assert eventually(lambda: statuses)[0] == 0
    """
    run(program)
