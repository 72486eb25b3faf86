"""A worker's side of sharing a host's watches, and the protocol that it speaks with `_relay`.

`RelayLink` finds or starts the relay, the process that watches for all of a host's workers, and
receives its freshness proofs on one socket. Each watch's `SharedSource` has a socket for its
changes. Start with link.py. Only a client with `share=` imports this package.
"""

from .address import RelayAddress, access_digest, check_peer, check_private, directory
from .channel import Channel, explain_failure
from .link import RelayLink
from .protocol import (
    MAX_REQUEST,
    REQUESTS,
    AskTime,
    Commit,
    Declined,
    Description,
    FeedDescription,
    FrameReader,
    Hello,
    Identity,
    Inspect,
    Problem,
    ProtocolError,
    Report,
    Reports,
    Request,
    Subject,
    Subscribe,
    Terms,
    Time,
    Welcome,
    frame,
    to_bytes,
    to_text,
)
from .rows import FRAME_BYTES, encode_rows
from .starter import RelayStarter

__all__ = [
    "FRAME_BYTES",
    "MAX_REQUEST",
    "REQUESTS",
    "AskTime",
    "Channel",
    "Commit",
    "Declined",
    "Description",
    "FeedDescription",
    "FrameReader",
    "Hello",
    "Identity",
    "Inspect",
    "Problem",
    "ProtocolError",
    "RelayAddress",
    "RelayLink",
    "RelayStarter",
    "Report",
    "Reports",
    "Request",
    "Subject",
    "Subscribe",
    "Terms",
    "Time",
    "Welcome",
    "access_digest",
    "check_peer",
    "check_private",
    "directory",
    "encode_rows",
    "explain_failure",
    "frame",
    "to_bytes",
    "to_text",
]
