"""A signal handler may raise, or close the client, between any two steps of the main thread."""

import pytest

from discovery import Instance
from tests.support.commands import python
from tests.support.waiting import reaches

RAISING = """
import random, signal, sys, time, discovery
from waiting import becomes, reaches
url, name, call, count = sys.argv[1:]
client, armed, random = discovery.Client(url, ttl=10), False, random.Random(1)
flags, service = client.watch_prefix(name), client.watch_service(name)
registration = client.register(discovery.Instance(name, "a", 1, id="a"))
registration.wait_ready(30), flags.wait_ready(30), reaches(service, {"a"})

class TimeLimit(Exception):
    pass

def strike(*_):
    if armed:
        raise random.choice([KeyboardInterrupt, TimeLimit, TimeoutError, SystemExit])

signal.signal(signal.SIGALRM, strike)
call = compile(call, "call", "eval")
for _ in range(int(count)):
    try:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3), 0.05)
            while True:
                eval(call)
        finally:
            armed = False
    except (KeyboardInterrupt, TimeLimit, TimeoutError, SystemExit):
        pass
signal.setitimer(signal.ITIMER_REAL, 0)
while client.put(name, b"last") or flags.snapshot().get(name) != b"last":
    time.sleep(0.05)  # a write that was interrupted may land after this one
registration.update(weight=7)
while service.select().weight != 7:
    time.sleep(0.01)
becomes(client.session, discovery.State.LIVE, within=0)
assert flags.status.resumes == service.status.resumes == client.session.status.expirations == 0
client.close()
"""


@pytest.mark.parametrize(
    ("kind", "call", "count"),
    [
        ("etcd", "client.put(name, b'1')", 3000),
        ("consul", "client.put(name, b'1')", 500),
        ("etcd", "flags.status, service.select(), flags.snapshot(), client.session.status", 500),
        ("etcd", "registration.update(weight=random.randint(1, 5)), registration.status", 500),
    ],
)
def test_a_handler_that_raises_harms_only_the_call_it_interrupts(shared, name, kind, call, count):
    python(RAISING, shared[kind].url, name, call, str(count))


CLOSING = """
import sys
url, name, how = sys.argv[1:]
if how == "gevent":
    from gevent import monkey; monkey.patch_all()
import os, random, signal, time, discovery
from waiting import reaches
random, observer = random.Random(1), discovery.Client(url).watch_service(name)

def close(*_):
    started = time.monotonic()
    client.close()
    took.append(time.monotonic() - started)

signal.signal(signal.SIGALRM, close)
for _ in range(10):
    client, took = discovery.Client(url, ttl=60), []
    watcher, lock = client.watch_service(name), client.lock(name + "-lock")
    registration = client.register(discovery.Instance(name, "a", 1, id="a"))
    reaches(watcher, {"a"}), reaches(observer, {"a"})
    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.03))
    while not took:
        try:
            client.put(name, b"1"), watcher.status, registration.update(weight=2)
        except discovery.DiscoveryError:
            time.sleep(0.001)
    assert took[0] < 5, took
    reaches(observer, set(), within=10)
"""


@pytest.mark.parametrize("how", ["threads", "gevent"])
def test_a_handler_may_close_the_client_at_any_moment(real, name, how):
    python(CLOSING, real.url, name, how)


def test_a_close_that_had_to_wait_for_the_interrupted_code_still_withdraws(real, connect, name):
    client, observer = connect(real, ttl=60), connect(real).watch_service(name)
    client.register(Instance(name, "a", 1, id="a"))
    (lock := client.lock(name)).acquire()
    reaches(observer, {"a"})
    with client._runtime.get().registrations.desired.changed:  # as `update` holds it
        client.close()
    reaches(observer, set(), within=10)
    assert not lock.held and connect(real).lock(name).acquire(10)
