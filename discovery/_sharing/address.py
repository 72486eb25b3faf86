"""Where a relay's socket, lock and log are, and who may be at the other end of that socket."""

import contextlib
import hashlib
import hmac
import inspect
import os
import socket
import stat
import struct
import sys
import tempfile
from pathlib import Path

import attrs

from .._config import as_address
from .._model import ConfigError
from ..backend import Backend
from .protocol import VERSION, to_bytes

NAME_LENGTH = 16
MAX_PATH = 107 if sys.platform == "linux" else 103  # bytes in a socket's address


@attrs.frozen
class RelayAddress:
    """Locates a relay's socket. Making an address does no I/O.

    One relay serves all of a user's clients whose backends have the same fingerprint.
    """

    share: bool | str
    fingerprint: str = attrs.field(repr=False)
    on_loopback: bool
    """Whether the registry is on loopback, which is another one in each network namespace."""
    backend_file: Path

    @classmethod
    def of(cls, backend: Backend) -> "RelayAddress | None":
        """Return the address of the backend's relay, or None if its watches cannot be shared."""
        if (fingerprint := backend.fingerprint()) is None:
            return None
        folder = directory(backend.settings.share)
        longest = MAX_PATH - len("/.sock") - NAME_LENGTH
        if len(os.fsencode(folder)) > longest:
            raise ConfigError(
                f"the path {folder} is too long for the relay's socket: give share= a directory of"
                f" at most {longest} bytes"
            )
        hosts = [(each.host, as_address(each.host)) for each in backend.endpoints]
        local = any(host == "localhost" or (ip and ip.is_loopback) for host, ip in hosts)
        return cls(backend.settings.share, fingerprint, local, Path(inspect.getfile(type(backend))))

    def socket(self) -> Path:
        """Return the socket's path, making its directory. Raise `OSError` if that isn't private."""
        folder = directory(self.share)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        check_private(folder)
        network = _network_namespace() if self.on_loopback else None
        identity = to_bytes(f"{VERSION} {_release(self.backend_file)} {network} {self.fingerprint}")
        # The salt keeps whoever can list the sockets from testing guesses at a password.
        digest = hmac.new(_salt(folder), identity, "sha256")
        return folder / f"{digest.hexdigest()[:NAME_LENGTH]}.sock"


def directory(share: bool | str) -> Path:
    """Return the sockets' directory. Do not cache it, since workers may run as another user."""
    if isinstance(share, str):
        return Path(share)
    return Path(os.environ.get("TMPDIR") or "/tmp", f"discovery-{os.geteuid()}").absolute()


def check_private(folder: Path) -> None:
    found = folder.stat()
    if found.st_uid != os.geteuid() or folder.lstat().st_uid not in (0, os.geteuid()):
        raise PermissionError(f"{folder} belongs to another user")
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}: chmod it to 700")


def check_peer(sock: socket.socket) -> int | None:
    """Return the peer's process id if known, or raise `PermissionError` if it is another user's.

    Where the system cannot name the peer, only the socket's file mode keeps other users out.
    """
    if sys.platform == "linux":
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid():
            raise PermissionError(f"the other end of the socket belongs to the user {user}")
        return int(pid) or None  # it is 0 in another namespace
    return None


def access_digest(backend: Backend) -> bytes:
    """A digest of the contents of the backend's credential files.

    It is not part of a relay's name, or each rotation of the credentials would need a new relay.
    """
    digest = hashlib.sha256()
    for path in backend.credential_files():
        with contextlib.suppress(OSError):
            digest.update(Path(path).read_bytes())
    return digest.digest()


def _release(backend_file: Path) -> list[int]:
    """Identify the installed code by its files' sizes, since commits can share a version number."""
    files = [*Path(__file__).parent.parent.rglob("*.py"), *backend_file.parent.glob("*.py")]
    return sorted(file.stat().st_size for file in files)


def _network_namespace() -> int | None:
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/net").st_ino
    return None


def _salt(folder: Path) -> bytes:
    path = folder / "salt"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as new:
            new.write(os.urandom(32))
            with contextlib.suppress(FileExistsError):  # another worker was first
                os.link(new.name, path)
    return path.read_bytes()
