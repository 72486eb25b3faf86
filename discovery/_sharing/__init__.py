"""Letting a host's workers share one set of watches, through a relay process.

    worker: RelayLink (one socket for proofs) ---+
            SharedStream (one socket per watch) -+-> relay: Server -> Hub -> Feed -> a direct watch

A worker's side starts in link.py, and the relay's in server.py. protocol.py has what they say to
each other. Only a client with `share=` imports this package.
"""

from .address import RelayAddress
from .hub import Upstream
from .launcher import Launcher
from .link import RelayLink
from .server import Server
from .status import RelayStatus, SharedWatch, status, statuses

__all__ = [
    "Launcher",
    "RelayAddress",
    "RelayLink",
    "RelayStatus",
    "Server",
    "SharedWatch",
    "Upstream",
    "status",
    "statuses",
]
