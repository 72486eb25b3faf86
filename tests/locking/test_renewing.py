"""Nothing that the application does on the library's threads delays a renewal."""

import contextlib
import logging
import threading

import pytest

from discovery import Balancer, Check, Instance, State
from discovery import RegistrationState as Is
from tests.support.waiting import eventually, throughout

TTL = 2


@pytest.fixture
def stays_well(real, connect, name):
    """A client, and a function that asserts that all that it holds stays held."""
    client = connect(real, ttl=TTL)
    lock, election = client.lock(name), client.election(f"{name}-e", "me")
    registration = client.register(Instance(name, "a", 80))
    registration.wait_ready()
    assert lock.acquire(10)
    token = eventually(lambda: election.token)

    def is_well():
        is_listed = registration.status.state is Is.VISIBLE
        is_live = client.session.status.state is State.LIVE
        return lock.held and election.token == token and is_listed and is_live

    return client, lambda: throughout(1.5 * TTL, is_well)


def test_a_hundred_checks_and_listeners_that_hang_cost_no_lock(stays_well, gate, name):
    client, check = stays_well
    for port in range(1, 101):
        client.register(Instance(f"{name}-hung", "a", port), Check(lambda: gate.wait(30)))
    client.session.subscribe(lambda status: gate.wait(30))
    check()


def test_a_log_handler_that_blocks_costs_no_lock_and_no_record(stays_well, gate, name, request):
    def emit(record):
        gate.wait(30)
        messages.append(record.getMessage())

    client, check = stays_well
    log, handler, messages = logging.getLogger("discovery"), logging.Handler(), []
    handler.emit = emit
    log.addHandler(handler)
    request.addfinalizer(lambda: log.removeHandler(handler))
    hangs = Check(lambda: gate.wait(30), timeout=0.1, fall=1)
    for port in range(1, 6):
        client.register(Instance(f"{name}-hung", "a", port), hangs)
    check()
    gate.set()
    eventually(lambda: sum("its check fails" in each for each in messages) == 5)


@pytest.mark.parametrize("hanging", ["change listener", "election listener", "where", "log filter"])
def test_nor_does_other_code_of_the_application_that_hangs(stays_well, gate, name, hanging, keep):
    def hang(argument):
        called.set()
        return gate.wait(30)

    (client, check), called = stays_well, threading.Event()
    watcher = client.watch_service(name)
    if hanging == "change listener":
        watcher.subscribe(hang)
    elif hanging == "election listener":
        client.election(f"{name}-e").subscribe(hang)
    elif hanging == "where":
        threading.Thread(target=Balancer(watcher, where=hang).select).start()
    else:
        (log := logging.getLogger("discovery")).addFilter(hang)
        keep(contextlib.ExitStack()).callback(log.removeFilter, hang)
    client.register(Instance(name, "b", 80))
    client.register(Instance(name, "c", 80), Check(lambda: False, fall=1))
    assert called.wait(10)
    check()
