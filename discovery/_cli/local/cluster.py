"""The base of the local clusters: their server processes, ports and temporary folder."""

import abc
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import ClassVar, TypeVar

import attrs

from discovery import ConfigError, Unavailable

C = TypeVar("C", bound="Cluster")
HOST = "127.0.0.1"


def find_program(name: str) -> str:
    variable = f"{name.upper().replace('-', '_')}_BIN"
    path = shutil.which(os.environ.get(variable) or name)
    if path is None:
        raise ConfigError(f"cannot find the program {name}: put it on PATH, or set {variable}")
    return os.path.abspath(path)


@attrs.define(eq=False)
class Server:
    name: str
    folder: Path
    port: int
    """The port that clients connect to."""
    peer_ports: tuple[int, ...]
    command: list[str] = attrs.Factory(list)
    process: "subprocess.Popen[bytes] | None" = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def running(self) -> bool:
        return self.process is not None

    def start(self) -> None:
        # The user's own settings must not point this server at a real cluster.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("ETCD_", "CONSUL_"))}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self.process = None


class Cluster(abc.ABC):
    """Local servers that run during a `with` block, and are then killed and their data deleted."""

    kind: ClassVar[str]
    program_name: ClassVar[str]
    server_class: ClassVar[type[Server]] = Server

    def __init__(self, size: int = 1) -> None:
        self.program = find_program(self.program_name)
        self.size = size
        self.servers: list[Server] = []
        self._cleanup = contextlib.ExitStack()
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory("-cluster")))

    @property
    def url(self) -> str:
        return f"{self.kind}://" + ",".join(server.address for server in self.servers)

    @abc.abstractmethod
    def configure(self, server: Server) -> None:
        """Set `server.command`, the command line that starts the server."""

    @abc.abstractmethod
    def is_ready(self, server: Server) -> bool:
        """Whether the server answers reads that need a quorum."""

    def new_server(self) -> Server:
        name = f"{self.kind}{len(self.servers) + 1}"
        server = self.server_class(
            name, self.folder / name, self.port(), (self.port(), self.port())
        )
        self.servers.append(server)
        return server

    def port(self) -> int:
        """Return a free port. On Linux it stays reserved, even while its server is down."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        return port

    def start(self) -> None:
        """Start the servers that are down, and wait for a quorum."""
        for server in self.servers:
            if server.process is None:
                server.start()
        self.wait_ready()

    def kill(self) -> None:
        for server in self.servers:
            server.kill()

    def wait_ready(self, timeout: float = 60.0) -> None:
        deadline = time.monotonic() + timeout
        for server in self.servers:
            while server.running and not self.is_ready(server):
                assert server.process is not None
                if server.process.poll() is not None or time.monotonic() > deadline:
                    tail = " ".join(server.log.read_text(errors="replace")[-2000:].split())
                    raise Unavailable(f"{server.name} did not start. Its log ends: {tail}")
                time.sleep(0.05)

    def __enter__(self: C) -> C:
        try:
            for server in [self.new_server() for _ in range(self.size)]:
                self.configure(server)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._cleanup:
            for server in self.servers:
                server.kill()
