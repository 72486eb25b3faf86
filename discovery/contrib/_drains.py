"""The drains that operators have set on a gunicorn server, kept in a file.

The server's masters and their sidecars (the child processes that register them) all have the file
open. It has no name, so it disappears with the server. Each change appends a line, so the two
sidecars that run during an upgrade by USR2 need no lock between them.
"""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Iterator, MutableMapping

from discovery.backend import Drain

log = logging.getLogger("discovery")

FORMAT_VERSION = 1


class Drains(MutableMapping[str, Drain]):
    """The drains in the file, by the name of the drained service."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._offset = 0
        self._known: dict[str, Drain | None] = {}

    def __getitem__(self, name: str) -> Drain:
        return self._current()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __setitem__(self, name: str, drain: Drain) -> None:
        self._append(name, drain)

    def __delitem__(self, name: str) -> None:
        self._append(name, None)

    def _append(self, name: str, drain: Drain | None) -> None:
        line = json.dumps([FORMAT_VERSION, name, drain and [drain.by, drain.reason]])
        with self._lock:
            self._known[name] = drain
            try:
                os.write(self._descriptor, f"\n{line}\n".encode())
            except OSError as error:
                log.error("cannot save the drain of %r, so a reload may undo it: %s", name, error)

    def _current(self) -> dict[str, Drain]:
        with self._lock:
            unread = os.fstat(self._descriptor).st_size - self._offset
            *lines, rest = os.pread(self._descriptor, unread, self._offset).split(b"\n")
            self._offset += unread - len(rest)
            for line in filter(None, lines):
                with contextlib.suppress(ValueError):  # a full disk has cut the line short
                    version, name, fields = json.loads(line)
                    if version == FORMAT_VERSION:  # the other master may be of a later release
                        self._known[name] = Drain(*fields) if fields else None
            return {name: drain for name, drain in self._known.items() if drain}
