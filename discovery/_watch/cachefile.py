"""The file that keeps one snapshot. docs/formats.md describes it."""

import base64
import contextlib
import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import attrs

from .._model import Instance, Service, Snapshot, Target, plain_fields

FORMAT_VERSION = 1
MAX_HEADER = 4096
ABANDONED_AFTER = 3600


@attrs.frozen
class Header:
    revision: int
    proven_at: float
    """A wall-clock time, because the monotonic clock does not mean the same after a reboot."""
    sha256: str


class CacheFile:
    """One target's cache file. Methods raise `OSError`, or `ValueError` for an untrusted file."""

    def __init__(self, folder: str, cluster: str, target: Target) -> None:
        self._is_service = isinstance(target, Service)
        identity = json.dumps([cluster, target.kind, *attrs.astuple(target)])
        self._key = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.path = Path(folder, f"{self._key}.v{FORMAT_VERSION}.snapshot")

    def header(self) -> Header:
        with self._open() as file:
            return self._read_header(file)

    def load(self) -> tuple[Snapshot[Any], float]:
        with self._open() as file:
            header, body = self._read_header(file), file.read()
        if hashlib.sha256(body).hexdigest() != header.sha256:
            raise ValueError("its checksum is wrong")
        try:
            entries = {
                key: Instance(**value) if self._is_service else base64.b64decode(value)
                for key, value in json.loads(body).items()
            }
        except (TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"its entries cannot be read: {error}") from None
        return Snapshot(entries, header.revision), header.proven_at

    def encode(self, snapshot: Snapshot[Any]) -> bytes:
        entries = {
            key: plain_fields(value) if self._is_service else base64.b64encode(value).decode()
            for key, value in snapshot.items()
        }
        return json.dumps(entries, separators=(",", ":"), sort_keys=True).encode()

    def write(self, header: Header, body: bytes) -> None:
        """Replace the file in one step, so that any number of workers may do so at once."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        first_line = json.dumps({"v": FORMAT_VERSION, "key": self._key, **attrs.asdict(header)})
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{self._key}.", self.path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([first_line.encode(), b"\n", body])
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, self.path)
        except BaseException:
            Path(temporary).unlink(missing_ok=True)
            raise

    def remove_abandoned(self) -> None:
        """Remove the temporary files of workers that were killed while they wrote."""
        for path in self.path.parent.glob(f"{self._key}.*.tmp"):
            with contextlib.suppress(OSError):
                if time.time() - path.lstat().st_mtime > ABANDONED_AFTER:
                    path.unlink()

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Open the file only if no other user can write it, since it decides where requests go."""
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        with open(self.path, "rb", opener=lambda path, mode: os.open(path, mode | flags)) as file:
            found = os.fstat(file.fileno())
            private = found.st_uid == os.geteuid() and not found.st_mode & 0o022
            if not (private and stat.S_ISREG(found.st_mode)):
                raise ValueError("it is not a plain file that only this user can write")
            yield file

    def _read_header(self, file: IO[bytes]) -> Header:
        try:
            fields = json.loads(file.readline(MAX_HEADER))
            if (fields["v"], fields["key"]) != (FORMAT_VERSION, self._key):
                raise ValueError("it is of another format or target")
            return Header(int(fields["revision"]), float(fields["proven_at"]), fields["sha256"])
        except (KeyError, TypeError, OverflowError, RecursionError, json.JSONDecodeError):
            raise ValueError("its first line is damaged") from None
