"""The relay's listening socket, and its claim to the socket's name."""

import os
import resource
import secrets
import socket
from pathlib import Path

from .._model import Refused
from .._sharing import Channel, Description, Inspect

MAX_DESCRIPTORS = 2**16
PROBE_TIMEOUT = 1.0


class ServerSocket:
    """The listening socket. The last relay to bind a path has it, and the one before then exits."""

    def __init__(self, path: Path, *, foreground: bool) -> None:
        """Raises `Refused` if a relay serves here. A foreground relay replaces a background one."""
        self.path = path
        descriptors = _raise_descriptor_limit()
        self.max_peers = descriptors * 3 // 4  # the rest is for the registry
        self.max_served = descriptors * 5 // 8  # further peers are told that the relay is full
        if (other := _probe(path)) and not (foreground and other.log):
            raise Refused(f"process {other.pid} is already the relay at {path}")
        self.socket = socket.socket(socket.AF_UNIX)
        # A worker must never find the name without a listener, or with a laxer mode.
        draft = path.with_suffix("." + secrets.token_hex(2))
        try:
            self.socket.bind(str(draft))
            draft.chmod(0o600)
            self.socket.listen(4096)
            self.socket.setblocking(False)
            self._file = draft.stat()
            draft.replace(path)
        except OSError:
            self.socket.close()
            draft.unlink(missing_ok=True)
            raise

    @property
    def has_the_name(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._file)
        except OSError:
            return False

    def close(self) -> None:
        if self.has_the_name:
            self.path.unlink(missing_ok=True)
        self.socket.close()


def _probe(path: Path) -> Description | None:
    try:
        with Channel() as channel:
            return channel.open(path, Inspect(), Description, PROBE_TIMEOUT)
    except OSError:
        return None


def _raise_descriptor_limit() -> int:
    """Raise and return the limit on open files, since each watch of each worker takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (ValueError, OSError):  # macOS has a lower limit than it reports
        return soft
    return wanted
