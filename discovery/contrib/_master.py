"""The gunicorn master's side of its registrations.

A thread in the master could leave workers stuck on an inherited lock, so a small child process,
the sidecar, does the registering. The master sends it one line of JSON whenever anything changes.
"""

import contextlib
import math
import os
import tempfile
import time
from typing import IO, Any

import attrs

from discovery import ConfigError
from discovery.toolkit import Process

from .._helpers import Helper, Launcher
from ._worker import STOPPING, slate_of

SIDECAR = "discovery.contrib._sidecar"
SEND_TIMEOUT = 1.0
RESPAWN_PAUSE = 1.0
SIGNAL_LAG = 0.1  # by then a signal to the whole server has reached the master too
DRAINS_VARIABLE = "DISCOVERY_DRAINS_FD"  # passes the file of drains on to the next master


@attrs.frozen
class RegistrationConfig:
    instance: dict[str, Any]
    check: str | None
    url: str | list[str] | None = attrs.field(repr=False)
    options: dict[str, object] = attrs.field(repr=False)
    drain: float
    doubtful: bool
    """Whether the instance's own address must be checked too."""


def validate(config: RegistrationConfig) -> None:
    """Check the config in a child process, so that the master imports no backend before gevent."""
    arguments = {"config": attrs.asdict(config)}
    with contextlib.closing(Launcher().start(f"{SIDECAR}:validate", arguments)) as helper:
        try:
            mistake = helper.await_reply(60)
        except ChildProcessError:
            mistake = "the process that checks the registration has failed"
    if mistake:
        raise ConfigError(mistake)


class Master:
    """Keeps the sidecar running, and tells it what to register and whether the server is ready.

    gunicorn has no hook for "every second" or "before stopping", so this wraps its methods.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self._added: tuple[object, list[RegistrationConfig]] = None, []
        self._drains = _open_drains(server)
        self._sidecar: Helper | None = None
        self._spawned_at = self._served_at = -math.inf
        self._sent: object = None
        self._had_successor = self._stopping = self._is_advertised = False
        self._epoch, self._finished_at = 0, 0.0
        manage_workers, stop, kill_worker = server.manage_workers, server.stop, server.kill_worker

        def manage_and_report() -> None:
            self._pass_back_signals()
            manage_workers()
            self._report()

        def withdraw_and_stop(graceful: bool = True) -> None:
            self._withdraw(graceful)
            stop(graceful)

        def allow_and_kill(pid: int, number: int) -> None:
            # After WINCH, the master goes on but stops all its workers, so withdraw first.
            if not server.num_workers and self._is_advertised and not self._stopping:
                self._report()
                self._drain()
            if (slate := slate_of(server.WORKERS.get(pid))) and number in STOPPING:
                slate.may_stop = True
            kill_worker(pid, number)

        server.manage_workers, server.stop = manage_and_report, withdraw_and_stop
        server.kill_worker = allow_and_kill

    def add(self, config: RegistrationConfig) -> None:
        """Add a registration, which lasts for as long as gunicorn's present configuration does."""
        self._added = self._server.cfg, [*self._configs, config]

    def hand_over(self) -> None:
        """Pass the file of drains to the next master. Runs in USR2's child, just before `exec`."""
        os.set_inheritable(self._drains.fileno(), True)
        self._server.cfg.env_orig[DRAINS_VARIABLE] = str(self._drains.fileno())

    @property
    def _configs(self) -> list[RegistrationConfig]:
        """The registrations of the present configuration. A HUP makes a new one, with its own."""
        added_for, configs = self._added
        return configs if added_for is self._server.cfg else []

    def _ready(self) -> bool:
        """Whether a worker has booted, or one had recently.

        The socket listens even without workers. A short gap between two only queues requests.
        """
        slates = list(map(slate_of, list(self._server.WORKERS.values())))
        self._finished_at = max([self._finished_at, *(each.finished_at for each in slates if each)])
        if any(slate is None or slate.has_booted for slate in slates):
            self._served_at = time.monotonic()
        patience = self._server.cfg.timeout or 30
        return bool(self._server.num_workers) and time.monotonic() - self._served_at < patience

    def _report(self, *, linger: bool = False) -> None:
        if self._stopping:
            return
        # After USR2 and a rollback, a new epoch takes the record back from the successor.
        if self._had_successor and not self._server.reexec_pid:
            self._epoch += 1
        self._had_successor = bool(self._server.reexec_pid)
        orders = [attrs.asdict(each) for each in self._configs]
        self._is_advertised = self._ready()
        message = {
            "orders": orders,
            "ready": self._is_advertised,
            "epoch": self._epoch,
            "linger": linger,
            "finished_at": self._finished_at,
        }
        try:
            if (sidecar := self._running_sidecar()) and message != self._sent:
                sidecar.send(message, SEND_TIMEOUT)
                self._sent = message
        except OSError as error:
            self._server.log.warning("discovery: cannot reach the registering process: %s", error)

    def _pass_back_signals(self) -> None:
        """Resend each held-back signal. The server goes on, so it was for that worker only."""
        for pid, worker in list(self._server.WORKERS.items()):
            slate = slate_of(worker)
            if slate and slate.held_signal and time.monotonic() - slate.held_at >= SIGNAL_LAG:
                number, slate.held_signal = slate.held_signal, 0
                self._server.kill_worker(pid, number)

    def _running_sidecar(self) -> Helper | None:
        if self._sidecar and not self._sidecar.is_running:
            self._server.log.warning("discovery: the registering process ended; starting another")
            self._sidecar.close()
            self._sidecar = None
        if self._sidecar is None and time.monotonic() - self._spawned_at >= RESPAWN_PAUSE:
            self._spawned_at, self._sent = time.monotonic(), None
            self._sidecar = Launcher().start(
                f"{SIDECAR}:serve", {"master": Process().pid}, passing=self._drains.fileno()
            )
        return self._sidecar

    def _withdraw(self, graceful: bool) -> None:
        if self._stopping or self._sidecar is None:
            return
        if (self._server.reexec_pid or self._server.master_pid) and not self._are_all_told():
            self._report(linger=True)  # another master goes on serving this address
            self._stopping = True
            return
        self._stopping = True
        self._sidecar.stop(patience=2)
        if graceful and self._ready():
            self._drain()

    def _are_all_told(self) -> bool:
        """Whether the signal has gone to every process, and so to the other master too."""
        time.sleep(SIGNAL_LAG)
        slates = map(slate_of, list(self._server.WORKERS.values()))
        return any(slate and slate.held_signal for slate in slates)

    def _drain(self) -> None:
        self._is_advertised = False
        time.sleep(max((each.drain for each in self._configs), default=0.0))


def _open_drains(server: Any) -> IO[bytes]:
    """Open the file of drains (see `_drains.py`), or take over that of the previous master."""
    inherited = os.environ.pop(DRAINS_VARIABLE, None)
    if inherited and server.master_pid:
        os.set_inheritable(int(inherited), False)
        return open(int(inherited), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0, dir=server.cfg.worker_tmp_dir)
