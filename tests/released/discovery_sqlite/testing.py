"""What the contract suite needs: a registry of its own, and an operator's hands on it."""

import os
import tempfile
from collections.abc import Mapping
from urllib.parse import quote

from .database import create, transaction, write


class Registry:
    def __enter__(self) -> "Registry":
        self._folder = tempfile.TemporaryDirectory()
        self._path = os.path.join(self._folder.name, "registry.db")
        self.url = f"sqlite://{quote(self._path)}"
        create(self._path)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._folder.cleanup()

    def transact(self, values: Mapping[str, bytes | None]) -> None:
        with transaction(self._path, timeout=10) as db:
            for key, value in values.items():
                write(db, key, value)

    def add_instance(self, name: str, id: str, port: int) -> None:
        self.transact({f"/services/{name}/{id}": f"127.0.0.1:{port}".encode()})

    def remove_instance(self, name: str, id: str) -> None:
        self.transact({f"/services/{name}/{id}": None})

    def expire_session(self, session: str) -> None:
        with transaction(self._path, timeout=10) as db:
            db.execute("DELETE FROM sessions WHERE id = ?", [session])

    def stop(self) -> None:
        with transaction(self._path, timeout=10):  # so that nobody is in the middle of a write
            os.rename(self._path, self._path + ".away")

    def start(self) -> None:
        os.rename(self._path + ".away", self._path)

    def wipe(self) -> None:
        self.stop()
        create(self._path + ".new")
        os.rename(self._path + ".new", self._path)
