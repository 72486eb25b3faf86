"""Looking at locks from outside, and waiters in the background."""

import json
import subprocess
from pathlib import Path

from etcd3 import etcdrpc

from discovery._cli.local.cluster import find_program
from discovery._cli.local.http import request
from tests.support.waiting import eventually


def session_of(lock):
    return lock._turns.get().holding[1].tenure.session


def leftovers(registry):
    """Its keys, and all sessions. For a registry of the test's own."""
    if registry.kind == "consul":
        keys = request(registry.server.port, "/v1/kv/?keys")[1]
        return [*json.loads(keys or "[]"), *registry.query("/v1/session/list")]
    keys = registry.call("KV", "Range", etcdrpc.RangeRequest(key=b"\0", range_end=b"\0")).kvs
    return [*keys, *etcdctl(registry, "lease", "list").stdout.splitlines()[1:]]


def etcdctl_command(etcd, *arguments):
    program = Path(find_program("etcd")).with_name("etcdctl")
    return [
        program if program.exists() else "etcdctl",
        f"--endpoints={etcd.server.address}",
        *arguments,
    ]


def etcdctl(etcd, *arguments):
    return subprocess.run(
        etcdctl_command(etcd, *arguments), capture_output=True, text=True, timeout=30, check=True
    )


def waiting(pool, client, name, timeout=60):
    """A future of the lock, once its waiter is blocked on a stream."""
    lock, keeper = client.lock(name), client._runtime.get().locks
    before = set(keeper.claims())
    future = pool.submit(lambda: lock.acquire(timeout) and lock)
    eventually(lambda: any(claim._stream for claim in set(keeper.claims()) - before))
    return future
