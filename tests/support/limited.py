"""A program that watches under a real limit: `python limited.py URL NAME HOW`.

It does each step when it reads a line, and prints what became of it.
"""

import contextlib
import logging
import os
import resource
import sys

from waiting import TTL, becomes, errors_of, eventually, reaches

import discovery
from discovery import State

URL, NAME, HOW = sys.argv[1:]
logging.disable(logging.WARNING)


def step(done):
    print(done, flush=True)
    sys.stdin.readline()


@contextlib.contextmanager
def none_left(what):
    limit = resource.RLIMIT_NOFILE if what == "descriptors" else resource.RLIMIT_NPROC
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (3, before[1]))
    yield
    resource.setrlimit(limit, before)


def outlast_a_shortage(what, when):
    with discovery.Client(URL, ttl=TTL) as rehearsal:  # imports what is loaded late
        rehearsal.watch_prefix(NAME).wait_ready()
    if os.getuid() == 0:  # root has no limit on threads
        os.setuid(54321)
    watcher = client.watch_prefix(NAME)
    if when == "later":
        watcher.wait_ready()
    with none_left(what):
        step("short")  # the link is cut now
        if when == "later" and what == "descriptors":
            becomes(watcher, State.STALE, within=TTL + 0.1)
        assert eventually(lambda: watcher.status.last_error)
        step("noticed")
    reaches(watcher, {NAME: b"1"}, within=TTL)


def refuse(option, value):
    def peak():
        with open("/proc/self/status") as file:
            return int(dict(line.split(":") for line in file)["VmHWM"].split()[0]) * 1024

    with discovery.Client(URL, ttl=TTL, **{option: value}) as limited:
        limited.watch_prefix(f"empty-{NAME}").wait_ready()
        with open("/proc/self/statm") as file:
            data = int(file.read().split()[5]) * resource.getpagesize()
        # Threads' stacks count towards this cap, though they are hardly touched.
        resource.setrlimit(resource.RLIMIT_DATA, (data + 150 * 2**20,) * 2)
        before, errors = peak(), errors_of(watcher := limited.watch_prefix(NAME))
        try:
            watcher.wait_ready(None)
        except discovery.Refused as error:
            assert option in str(error) and isinstance(error, discovery.NotReady)
        eventually(lambda: len(errors) >= 5)
        assert all(isinstance(error, discovery.Refused) for error in errors), errors
        print("grew by", (peak() - before) // 2**20, "MiB")
        assert peak() - before < 60 * 2**20, peak() - before


client = discovery.Client(URL, ttl=TTL)
kind, *arguments = HOW.split()
{"shortage": outlast_a_shortage, "refusal": refuse}[kind](*arguments)
client.close()
print("survived")
