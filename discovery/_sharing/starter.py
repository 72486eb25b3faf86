"""Starting a relay that belongs to no worker."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .._helpers import Launcher
from .._threads import PerProcess
from .address import RelayAddress

MAX_LOG_BYTES = 2**21

_starting: PerProcess[dict[Path, object]] = PerProcess(lambda parent: {})


class RelayStarter:
    def __init__(
        self, address: RelayAddress, entry: str, url: str, options: Mapping[str, str]
    ) -> None:
        self.address = address
        self._entry = entry
        self._url = url
        self._options = options
        self._launcher = Launcher()

    @contextlib.contextmanager
    def lock(self, path: Path) -> Iterator[bool]:
        """Try to lock the socket at `path`, and yield whether this client may start its relay."""
        # Unlike flock, lockf does not pass to a forked child. But it excludes no other thread.
        starting, turn = _starting.get(), object()
        if starting.setdefault(path, turn) is not turn:
            yield False
            return
        try:
            with open(path.with_suffix(".lock"), "ab", opener=_private) as file:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    locked = True
                except (BlockingIOError, PermissionError):
                    locked = False
                yield locked
        finally:
            del starting[path]

    def start(self, path: Path, timeout: float, give_up: Callable[[], bool]) -> None:
        """Start a relay, and return once it listens. Raise `OSError` if it does not."""
        log, options = path.with_suffix(".log"), {**self._options, "share": str(path.parent)}
        arguments = {"url": self._url, "options": options, "log_file": str(log)}
        with open(log, "ab", opener=_private) as output:
            if output.tell() > MAX_LOG_BYTES:  # from relays that died before they could rotate
                output.truncate(0)
            relay = self._launcher.start(
                self._entry, arguments, output=output.fileno(), detach=True
            )
        with contextlib.closing(relay):
            try:
                relay.await_reply(timeout, give_up)
            except ChildProcessError as error:
                raise ChildProcessError(f"{error}: see {log}") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
