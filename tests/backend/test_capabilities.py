"""What a backend must write, and what it may add."""

import dataclasses
from importlib import metadata

import pytest

from discovery import Client, ConfigError, Instance, State, Unavailable
from discovery._connection import loader
from discovery._threads import backoff
from discovery.backend import Backend, Batch, Capability, Connection, Entry, PollingStream, Service
from tests.released.backend import Registry as Released
from tests.support.registries import File
from tests.support.waiting import TTL, becomes, eventually, reaches


class Minimal(Connection):
    """It fails the test if it is asked for anything but a service."""

    up = True

    def read(self, target):
        if not isinstance(target, Service):
            raise SystemExit(f"asked for {target}")
        if not Minimal.up:
            raise Unavailable("it is down")
        return Batch(1, [Entry("a", Instance(target.name, "h", 80, id="a"))], complete=True)

    def follow(self, target, revision):
        return PollingStream(self, target, revision, 0.05)


class MinimalBackend(Backend):
    default_port = 1

    def connect(self, endpoint):
        return Minimal()


@pytest.fixture
def minimal(monkeypatch):
    point = metadata.EntryPoint("minimal", f"{__name__}:MinimalBackend", loader.GROUP)
    monkeypatch.setattr(loader, "_find", lambda scheme: point)
    monkeypatch.setattr(Minimal, "up", True)
    return "minimal://"


def test_read_and_follow_are_enough_to_recover_within_ttl(minimal, connect, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_DELAY", backoff.MAX_DELAY)  # as after a long outage
    Minimal.up = False
    client = connect(minimal)
    watcher = client.watch_service("api")
    eventually(lambda: watcher.status.last_error and client.session.status.last_error)
    Minimal.up = True
    reaches(watcher, {"a"}, within=TTL)
    becomes(client.session, State.LIVE, within=TTL)
    assert (client.session.status.id, client.session.status.last_error) == (None, None)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda client: client.watch_prefix("k"), "has only services"),
        (lambda client: client.put("k", "v"), "no keys"),
        (lambda client: client.register(Instance("a", "h", 1)), "cannot register"),
        (lambda client: client.watch_members(), "cannot list its members"),
    ],
)
def test_a_missing_capability_is_an_error_at_the_call(minimal, connect, use, cause):
    client = connect(minimal)
    with pytest.raises(ConfigError, match=f"^minimal:// .*{cause}"):
        use(client)
    assert not client.session.started


def test_each_backend_claims_what_it_has(keep):
    def claims(url):
        return {each.value for each in Client(url).backend.capabilities}

    for url in ("etcd://", "consul://", "memory://"):
        assert claims(url) == {each.value for each in Capability}
    assert claims(keep(Released()).url) == {"keys", "sessions", "registration"}
    assert claims(keep(File()).url) == set()


def test_a_backend_that_registers_need_not_list_its_members(keep, connect):
    with pytest.raises(ConfigError, match="cannot list its members"):
        connect(keep(Released())).watch_members()


def test_a_connect_that_fails_does_not_make_register_raise(minimal, connect, monkeypatch):
    def fail(self, endpoint):
        raise Unavailable("no certificate yet")

    monkeypatch.setattr(MinimalBackend, "connect", fail)
    registration = connect(minimal).register(Instance("a", "h", 1))
    assert "no certificate yet" in str(eventually(lambda: registration.status.last_error))


def test_a_connection_that_cannot_be_hashed_can_share_its_polls():
    @dataclasses.dataclass
    class Counting(Connection):
        has_one_revision = True
        revision: int = 1

        def read(self, target):
            self.revision += 1
            return Batch(self.revision, [], complete=True)

        def follow(self, target, revision):
            return PollingStream(self, target, revision, 0.01)

    assert next(iter(Counting().follow(Service("a"), 1))).revision > 1
