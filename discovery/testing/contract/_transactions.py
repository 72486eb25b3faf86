"""The contract for `Capability.TRANSACTIONS`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from discovery import LockError
from discovery.backend import Capability

from ._base import Connect, Fixtures, Operator, needs


class TransactionsContract(Fixtures):
    def test_get_tells_a_missing_key_from_an_empty_one_and_from_its_neighbours(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.KEYS)
        client = connect(shared_registry)
        client.put(f"{name}/ab", b"\x00\xff")
        client.put(f"{name}/empty", b"")
        keys = [f"{name}/{key}" for key in ("a", "ab", "empty")]
        assert list(map(client.get, keys)) == [None, b"\x00\xff", b""]

    def test_no_update_is_lost(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.TRANSACTIONS)
        client = connect(shared_registry)

        def increment(number: int) -> int:
            return int(client.update(name, lambda old: str(int(old or 0) + 1), None) or 0)

        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(increment, range(40))) == list(range(1, 41))
        assert client.update(name, lambda old: None) is client.get(name) is None

    def test_a_write_sets_and_deletes_and_one_with_a_lock_needs_that(
        self, shared_registry: Operator, connect: Connect, name: str
    ) -> None:
        needs(shared_registry, Capability.TRANSACTIONS)
        client, a, b = connect(shared_registry), f"{name}-a", f"{name}-b"
        client.write({a: "1", b: "1"})
        client.write({a: "2", b: None, f"{name}-absent": None})
        assert (client.get(a), client.get(b)) == (b"2", None)
        needs(shared_registry, Capability.LOCKS)
        (lock := client.lock(name)).acquire()
        client.write({a: "3"}, lock=lock)
        for key in client.watch_prefix(f"{name}/").snapshot():
            client.delete(key)
        with pytest.raises(LockError):
            client.write({a: "4"}, lock=lock)
        assert client.get(a) == b"3"
