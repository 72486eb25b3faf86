"""A child can log and print, although it was forked while a background thread did so."""

import textwrap

import pytest

from tests.support.commands import python

PROLOGUE = """
import io, logging.handlers, os, signal, sys, threading, discovery
from discovery.testing import MemoryRegistry

class FullPipe(io.FileIO):
    def write(self, data):
        if os.getpid() == parent:
            writing.set()
            forked.wait()
        return super().write(data)

def stalling(file, kind=io.BufferedWriter, **options):
    return io.TextIOWrapper(kind(FullPipe(file, "w+")), **options)

def say(*arguments):
    print("hello", file=sys.stderr)
    return True

def warn(*arguments):
    logging.getLogger("discovery").warning("hello")

def fork_and_exit(in_child):
    assert writing.wait(30)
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
        "fork_and_exit(lambda: print('child', file=sys.stderr))",
    )
    assert result.stderr.count("child\n") == 1


@pytest.mark.parametrize(
    "handler",
    [
        "logging.StreamHandler(stalling(path))",
        "logging.StreamHandler(stalling(path, io.BufferedRandom))",
        "logging.handlers.MemoryHandler(1, target=logging.StreamHandler(stalling(path)))",
    ],
)
def test_a_child_can_log_to_a_handlers_own_file(handler, tmp_path):
    program = f"""
        path = {str(tmp_path / "log")!r}
        logging.root.addHandler({handler})
        client.watch_prefix("key").subscribe_state(warn)
        fork_and_exit(lambda: logging.error("child"))
    """
    run(program)
    assert (tmp_path / "log").read_text().count("child\n") == 1


@pytest.mark.parametrize("stderr", ["None", "io.StringIO()", "closed", "detached", "gutted"])
def test_a_child_can_print_whatever_has_become_of_another_stream(stderr):
    program = f"""
        (closed := open(os.devnull, "w")).close()
        (detached := open(os.devnull, "w")).detach()
        (gutted := open(os.devnull, "w")).buffer.detach()
        sys.stdout, sys.stderr = stalling(1), {stderr}
        sys.unraisablehook = lambda _: os.write(1, b"raised")
        client.watch_prefix("key").subscribe_state(lambda status: print(flush=True))
        fork_and_exit(lambda: (print("child", flush=True), os._exit(0)))
    """
    assert run(program).stdout.strip() == "child"


@pytest.mark.parametrize("forker", ["daemonize()", "watcher.subscribe_state(daemonize)"])
def test_a_fork_that_cuts_into_no_other_call_keeps_the_buffers_as_a_daemon_needs(forker):
    program = f"""
        def daemonize(*arguments):
            sys.stdout = open(1, "w")
            sys.stdout.buffer.write(b"early, ")
            if os.fork() == 0:
                print("child", flush=True)
            os._exit(0)

        warn()
        (watcher := client.watch_prefix("key")).wait_ready()
        {forker}
        forked.wait(30)
    """
    assert run(program).stdout == "early, child\n"
