"""The release's SQLite example, installed beside today's under the scheme `released://`."""

import sys
from pathlib import Path
from unittest import mock

from .discovery_sqlite import testing


class Registry(testing.Registry):
    def __enter__(self):
        super().__enter__()
        self.url = self.url.replace("sqlite://", "released://")
        site = Path(self._folder.name)
        (info := site / "released-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: released\nVersion: 0.1.0\n")
        (info / "entry_points.txt").write_text(
            "[discovery.backends]\nreleased = tests.released.discovery_sqlite:SqliteBackend\n"
        )
        self._installed = mock.patch.object(sys, "path", [*sys.path, str(site)])
        self._installed.start()
        return self

    def __exit__(self, *exc_info):
        self._installed.stop()
        super().__exit__(*exc_info)
