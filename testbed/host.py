"""A directory for relays, and the relays that clients start in it."""

import contextlib
import re
import tempfile
from pathlib import Path

import psutil

from discovery.testing._waiting import eventually


class Host:
    """Give `folder` as `share=`. Its relays are killed at the end."""

    def __enter__(self) -> "Host":
        self._temporary = tempfile.TemporaryDirectory(prefix="relay", dir="/tmp")  # a short path
        self.folder = Path(self._temporary.name)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
        self._temporary.cleanup()

    @property
    def log(self) -> str:
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    @property
    def started(self) -> list[int]:
        """The process id of each relay that has listened here."""
        return [int(pid) for pid in re.findall(r"\[(\d+)\] \[INFO\] relaying", self.log)]

    @property
    def relays(self) -> list[psutil.Process]:
        """Those that are still there."""
        found = []
        for pid in self.started:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if any(str(self.folder) in file.path for file in process.open_files()):
                    found.append(process)
        return found

    @property
    def relay(self) -> psutil.Process:
        (only,) = eventually(lambda: self.relays)
        return only

    def kill(self) -> None:
        for process in self.relays:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
