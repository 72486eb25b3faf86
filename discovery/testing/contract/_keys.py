"""The contract for `Capability.KEYS`."""

import time
from collections.abc import Callable
from typing import Any

import pytest

from discovery import Snapshot, State, Unavailable
from discovery.backend import Capability

from .._waiting import TTL, Recorder, Step, becomes, eventually, reaches, repeating, throughout
from ._base import Connect, Fixtures, Operator, needs


class KeysContract(Fixtures):
    def test_a_prefix_has_full_keys_and_bytes_and_nothing_from_outside(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        client = connect(shared_registry)
        client.put(f"{name}/a", b"\x00\xff")
        client.put(f"{name}/deep/b", "é")
        client.put(f"{name}/empty", b"")
        client.put(f"{name}0", b"a neighbour")
        assert dict(client.watch_prefix(f"{name}/").snapshot()) == {
            f"{name}/a": b"\x00\xff",
            f"{name}/deep/b": "é".encode(),
            f"{name}/empty": b"",
        }

    def test_listeners_hear_everything_first_and_then_each_step(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        client, a, b = connect(shared_registry), f"{name}/a", f"{name}/b"
        client.put(a, b"1")
        watcher = client.watch_prefix(f"{name}/")
        recorder = Recorder(watcher)
        assert dict(recorder.changes[0].added) == {a: b"1"}
        script: list[tuple[Callable[[], None], Step]] = [
            (lambda: client.put(b, b"2"), ({b: b"2"}, {}, {})),
            (lambda: client.put(a, b"3"), ({}, {a: b"3"}, {})),
            (lambda: client.delete(b), ({}, {}, {b: b"2"})),
            (lambda: client.delete(a), ({}, {}, {a: b"3"})),
        ]
        steps = []
        for write, step in script:
            write()
            steps.append(step)
            recorder.heard(steps)
        revisions = [change.snapshot.revision for change in recorder.changes]
        assert revisions == sorted(set(revisions))
        assert dict(recorder.changes[0].snapshot) == {a: b"1"}

    def test_writes_that_change_nothing_are_not_heard(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        client = connect(shared_registry)
        client.put(f"{name}/a", b"1")
        recorder = Recorder(client.watch_prefix(f"{name}/"))
        client.put(f"{name}/a", b"1")
        client.delete(f"{name}/absent")
        client.put(f"{name}/b", b"2")
        recorder.heard([({f"{name}/b": b"2"}, {}, {})])

    def test_a_transaction_is_never_seen_half_applied(
        self, shared_registry: Any, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        keys = [f"{name}/{n}" for n in range(40)]
        watcher = connect(shared_registry).watch_prefix(f"{name}/")
        recorder = Recorder(watcher)

        def whole(snapshot: Snapshot[bytes]) -> None:
            assert len(snapshot) in (0, 40) and len(set(snapshot.values())) <= 1

        with repeating(lambda n: whole(watcher.snapshot())) as readings:
            eventually(lambda: readings)
            for round in range(30):
                shared_registry.transact(
                    dict.fromkeys(keys, None if round % 5 == 3 else b"%d" % round)
                )
            reaches(watcher, dict.fromkeys(keys, b"29"))
        for change in recorder.changes:
            whole(change.snapshot)

    @pytest.mark.parametrize("writes", ["none", "inside", "outside"])
    def test_a_healthy_registry_never_reads_stale(
        self, shared_registry: Operator, connect: Connect, name: str, writes: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        client = connect(shared_registry, audit_interval=1)
        watcher, service = client.watch_prefix(f"{name}/"), client.watch_service(name)
        recorder = Recorder(watcher)
        service.wait_ready()
        becomes(client.session, State.LIVE)

        def write(n: int) -> None:
            if writes != "none":
                client.put(f"{name}/{n % 7}" if writes == "inside" else f"other-{name}", str(n))

        with repeating(write, pause=0.005):
            subjects = (watcher, service, client.session)
            throughout(2 * TTL, lambda: all(s.status.state is State.LIVE for s in subjects))
        assert recorder.states == [State.LIVE]
        for status in (watcher.status, service.status):
            assert (status.resumes, status.resyncs, status.last_error) == (0, 0, None)

    def test_an_outage_is_reported_and_survived(self, registry: Any, connect: Connect) -> None:
        needs(registry, Capability.KEYS)
        registry.transact({"k/a": b"1"})
        client = connect(registry)
        watcher = client.watch_prefix("k/")
        heard: list[State] = []
        recorder = Recorder(watcher)
        becomes(client.session, State.LIVE)
        client.session.subscribe(lambda status: heard.append(status.state))

        registry.stop()
        time.sleep(TTL)
        assert watcher.status.state is client.session.status.state is State.STALE
        assert isinstance(watcher.status.last_error, Unavailable)
        assert dict(watcher.snapshot()) == {"k/a": b"1"}
        with pytest.raises(Unavailable):
            client.put("k/b", b"lost")

        registry.start()
        registry.transact({"k/b": b"2"})
        reaches(watcher, {"k/a": b"1", "k/b": b"2"}, within=TTL)
        recorder.heard([({"k/b": b"2"}, {}, {})])
        eventually(lambda: recorder.states == heard == [State.LIVE, State.STALE, State.LIVE])

    def test_a_wiped_registry_is_noticed(self, registry: Any, connect: Connect) -> None:
        needs(registry, Capability.KEYS)
        # The values all differ, so that Consul's index gets well past what it is after the wipe.
        for n in range(20):
            registry.transact({f"k/{n % 2}": b"old %d" % n})
        watcher = connect(registry).watch_prefix("k/")
        watcher.wait_ready()
        registry.wipe()
        registry.transact({"k/new": b"1"})
        reaches(watcher, {"k/new": b"1"}, within=TTL)
        assert watcher.status.resyncs == 1
