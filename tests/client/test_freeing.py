"""What is closed is freed, while its client lives on."""

import gc
import weakref

import pytest

from discovery import Balancer, Instance
from tests.support.waiting import eventually


def are_freed(references):
    return lambda: gc.collect() >= 0 and not any(each() for each in references)


@pytest.mark.parametrize("extra", ["nothing", "a cache and a relay"])
def test_closed_watchers_are_freed(real, host, connect, name, tmp_path, extra):
    options = {} if extra == "nothing" else {"cache_dir": tmp_path, "share": host.folder}
    client, stores = connect(real, ttl=600, **options), []
    real.add_instance(name, name)
    for watch in [client.watch_service, client.watch_prefix] * 2 + [
        lambda _: client.watch_members()
    ]:
        with watch(name) as watcher:
            watcher.wait_ready()
            watcher.subscribe(lambda change: None)
            watcher.subscribe_state(lambda status: None)
            if watch == client.watch_service:
                Balancer(watcher).select(key="k")
            stores.append(weakref.ref(watcher._watch.get().store))
        del watcher
    eventually(are_freed(stores), within=3)


def test_so_are_elections_locks_registrations_and_clients(real, connect, name):
    client = connect(real, ttl=60)
    with client.election(name, "me") as election:
        election.subscribe(lambda news: None)
        eventually(lambda election=election: election.is_leader)
    with client.lock(f"{name}-lock") as lock:
        claim = lock._turns.get().holding[1]
    with client.register(Instance(name, "h", 80), check=lambda: True) as registration:
        registration.wait_ready()
    with type(client)(real.url) as other:
        other.session.subscribe(lambda status: None)
        other.watch_prefix(name).subscribe(lambda change: None)
        other.lock(f"{name}-other").acquire()
    references = list(map(weakref.ref, [election, claim, registration._record, other]))
    del election, claim, lock, registration, other
    eventually(are_freed(references), within=3)
