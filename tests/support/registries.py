"""The registries that need no server, with the methods that testbed's clusters have."""

import json
import os
import tempfile
import uuid
from pathlib import Path
from urllib.parse import quote

from discovery._connection import load_backend
from testbed.consul import Consul
from testbed.etcd import Etcd


class Memory:
    kind = "memory"

    def __init__(self):
        self.url = f"memory://{uuid.uuid4().hex}"
        self.store = store = load_backend(self.url, {}).store
        self.stop, self.start, self.wipe = store.stop, store.start, store.wipe
        self.compact, self.transact = store.compact, store.commit
        self.expire_session = store.close_session

    put, delete = Etcd.put, Etcd.delete
    add_instance = Etcd.add_instance
    remove_instance = remove_registered = Etcd.remove_instance

    def version(self, name):
        return [row.version for key, row in self.store.rows.items() if f"/{name}/" in key]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.store.wipe()


class File:
    def __enter__(self):
        self._folder, self._services = tempfile.TemporaryDirectory(), {}
        self.path = Path(self._folder.name, "services.json")
        self.url = f"file://{quote(str(self.path))}"
        self.start()
        return self

    def __exit__(self, *exc_info):
        self._folder.cleanup()

    def add_instance(self, name, id, port=80):
        self._services.setdefault(name, {})[id] = {"id": id, "host": "127.0.0.1", "port": port}
        self.start()

    def remove_instance(self, name, id):
        del self._services[name][id]
        self.start()

    def stop(self):
        self.path.unlink()

    def start(self):
        document = {name: list(each.values()) for name, each in self._services.items()}
        (new := self.path.with_suffix(".new")).write_text(json.dumps(document))
        os.replace(new, self.path)

    def wipe(self):
        self._services.clear()
        self.start()


KINDS = {"etcd": Etcd, "consul": Consul, "memory": Memory}
