"""The values that the files in data/ hold."""

from pathlib import Path

import discovery
from discovery import Instance, Member, Snapshot, State

DATA = Path(__file__).parent / "data"

PLAIN = Instance("released", "10.0.0.5", 8000)
FULL = Instance(
    "released",
    "::1",
    80,
    id="a/b é",
    tags=["v2", "é"],
    meta={"zone": "a b"},
    weight=3,
    draining=True,
)
INSTANCES = {PLAIN.id: PLAIN, FULL.id: FULL}
OWNER = "released-owner"
KEYS = {"released/text": "é".encode(), "released/binary": b"\x00\xff"}
PICKLED = {
    "plain": PLAIN,
    "full": FULL,
    "member": Member("8e9e", "etcd1", ("http://a:2379",), True, None, peer_urls=("http://a:2380",)),
    "snapshot": Snapshot(INSTANCES, 7),
    "status": discovery.SessionStatus(
        state=State.LIVE, age=1.5, last_error=None, id="1f", expirations=0
    ),
}

# What release 0.2.0 stored. An operator drained the first, and the second drains itself.
WITH_PORTS = {
    id: Instance("ported", "10.0.0.5", 80, id=id, draining=id != "serving", ports={"grpc": 9000})
    for id in ("drained", "leaving", "serving")
}
