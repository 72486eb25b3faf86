"""A child can log and print, although it was forked while a background thread did so."""

import textwrap

import pytest

from tests.support.commands import python

PROLOGUE = """
import io, logging, os, signal, sys, threading

before_forking = []  # these run after the library's own hooks
os.register_at_fork(before=lambda: [hook() for hook in before_forking])

import discovery
from discovery.testing import MemoryRegistry

class FullPipe(io.FileIO):
    def write(self, data):
        if os.getpid() == parent:
            writing.set()
            forked.wait()
        return super().write(data)

def stalling(descriptor, **options):
    return io.TextIOWrapper(io.BufferedWriter(FullPipe(descriptor, "w")), **options)

def say(*arguments):
    print("hello", file=sys.stderr)
    return True

def warn(*arguments):
    logging.getLogger("discovery").warning("hello")

def fork_and_exit(in_child):
    if os.fork() == 0:
        signal.alarm(10)
        in_child()
        sys.exit()
    forked.set()
    assert os.wait()[1] == 0, "the child hung"
    os._exit(0)

parent, writing, forked = os.getpid(), threading.Event(), threading.Event()
client = (registry := MemoryRegistry()).client(ttl=1)
"""

WRITERS = {
    "a warning of a watch": """
        registry.put("app/n", "bad")
        (config := client.watch_config("app/", parse=lambda texts: int(texts["n"]))).status
    """,
    "a warning that is handled later": 'discovery._threads.start_thread("scheduler", warn)',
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
    return python("\n".join([PROLOGUE, *map(textwrap.dedent, parts)]))


@pytest.mark.parametrize("writer", WRITERS)
def test_whoever_is_stuck_on_stderr_holds_up_neither_the_fork_nor_the_child(writer):
    result = run(
        "sys.stderr = stalling(2, line_buffering=True)",
        WRITERS[writer],
        "assert writing.wait(30)",
        "fork_and_exit(lambda: print('child', file=sys.stderr))",
    )
    assert result.stderr.count("child\n") == 1


@pytest.mark.parametrize("logger", ["", "discovery"])
def test_a_child_can_log_to_a_handlers_own_file(logger):
    program = f"""
        logging.getLogger({logger!r}).addHandler(logging.StreamHandler(stalling(1)))
        client.watch_prefix("key").subscribe_state(warn)
        assert writing.wait(30)
        fork_and_exit(lambda: logging.getLogger("discovery").error("child"))
    """
    assert run(program).stdout.count("child\n") == 1


def test_a_child_can_print_although_a_listener_began_to_just_before_the_fork():
    program = """
        sys.stdout = stalling(1)
        watcher, listener = client.watch_prefix("key"), lambda status: print(flush=True)
        before_forking += [lambda: watcher.subscribe_state(listener), writing.wait]
        fork_and_exit(lambda: print("child"))
    """
    assert run(program).stdout.count("child\n") == 1


def test_output_is_not_lost_if_the_parent_leaves_at_once_as_a_daemons_does():
    program = """
        import os, sys, discovery
        sys.stdout = open(1, "w")
        sys.stdout.buffer.write(b"bytes, ")
        print("text, ", end="")
        if os.fork():
            os._exit(0)
        print("child")
    """
    assert python(program).stdout == "bytes, text, child\n"


@pytest.mark.parametrize("stdout", ["None", "io.StringIO()", "closed", "detached"])
def test_an_unusual_stdout_disturbs_no_fork(stdout):
    program = f"""
        import io, os, sys, discovery
        (closed := open(os.devnull, "w")).close()
        (detached := open(os.devnull, "w")).detach()
        sys.stdout = {stdout}
        if os.fork():
            os._exit(os.wait()[1] != 0)
        os._exit(0)
    """
    assert python(program).stderr == ""
