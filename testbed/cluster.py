"""What an operator can do to a cluster, by ways that do not go through the library."""

import abc
import shutil
import signal
from collections.abc import Mapping
from typing import Any

from discovery._cli import local


class Server(local.Server):
    frozen = False

    @property
    def running(self) -> bool:
        return super().running and not self.frozen

    def kill(self) -> None:
        super().kill()
        self.frozen = False

    def freeze(self) -> None:
        assert self.process is not None
        self.process.send_signal(signal.SIGSTOP)
        self.frozen = True

    def thaw(self) -> None:
        assert self.process is not None
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False


class RealCluster(local.Cluster):
    """What can be done to the processes of either kind."""

    server_class = Server
    servers: list[Server]  # type: ignore[assignment]

    @abc.abstractmethod
    def transact(self, values: Mapping[Any, bytes | None]) -> object:
        """Write and delete (None) keys in one step."""

    @abc.abstractmethod
    def leader(self) -> Server: ...

    @property
    def server(self) -> Server:
        """One that is up."""
        return next(server for server in self.servers if server.running)

    def url_of(self, *servers: Server) -> str:
        return f"{self.kind}://" + ",".join(server.address for server in servers)

    def followers(self) -> list[Server]:
        leader = self.leader()
        return [server for server in self.servers if server is not leader and server.running]

    def put(self, key: str, value: bytes) -> None:
        self.transact({key: value})

    def delete(self, key: str) -> None:
        self.transact({key: None})

    def stop(self) -> None:
        self.kill()

    def wipe(self) -> None:
        self.kill()
        for server in self.servers:
            shutil.rmtree(server.folder)
        self.start()

    def back_up(self) -> None:
        self.kill()
        for server in self.servers:
            shutil.copytree(server.folder, f"{server.folder}.backup", dirs_exist_ok=True)
        self.start()

    def restore(self) -> None:
        self.kill()
        for server in self.servers:
            shutil.rmtree(server.folder)
            shutil.copytree(f"{server.folder}.backup", server.folder)
        self.start()
