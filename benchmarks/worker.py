"""A process of its own for each contender, and the questions that it answers."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import psutil

from .contender import Contender
from .registries import Place, Written

P = ParamSpec("P")
T = TypeVar("T")
Team = list[Contender]

LONGEST_CALL = 600


class Worker:
    """Holds a team of like contenders. This one is in the writer's process, as memory:// needs."""

    def __init__(self, contender: type[Contender], place: Place, count: int = 1) -> None:
        self.name, self.place = contender.name, place
        self._team: Team = []
        self.call(_enlist, contender, place, count)

    def call(
        self, function: Callable[Concatenate[Team, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return function(self._team, *args, **kwargs)

    def close(self) -> None:
        for contender in self._team:
            contender.close()


class RemoteWorker(Worker):
    def __init__(self, contender: type[Contender], place: Place, count: int = 1) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()
        super().__init__(contender, place, count)

    def call(
        self, function: Callable[Concatenate[Team, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        self._pipe.send((function, args, kwargs))
        if not self._pipe.poll(LONGEST_CALL):
            raise TimeoutError(f"{self.name} hangs in {function.__name__}")
        return cast(T, self._pipe.recv())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep it, and any program that it runs, from seeing what happens meanwhile."""
        process = psutil.Process(self._process.pid)
        family = [process, *process.children(recursive=True)]
        try:
            _signal(family, signal.SIGSTOP)
            yield
        finally:
            _signal(family, signal.SIGCONT)

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()
        self._process.join()


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent cleans up, and then hangs up
    os.environ["no_proxy"] = "*"
    team: Team = []
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                function, args, kwargs = pipe.recv()
                pipe.send(function(team, *args, **kwargs))
    finally:
        for contender in team:
            contender.close()
    os._exit(0)  # some peers' threads cannot be stopped


def _enlist(team: Team, contender: type[Contender], place: Place, count: int) -> None:
    team += [contender(place) for _ in range(count)]


def _wait(condition: Callable[[], Any], deadline: float) -> bool:
    """Listeners take their own times, so looking only now and then costs no precision."""
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def sync(team: Team) -> float:
    """Start one after the other. Return the seconds that the last took to have its copy."""
    for contender in team:
        started = time.monotonic()
        contender.start()
        if not _wait(lambda c=contender: c.heard_at > 0, started + 60):  # type: ignore[misc]
            raise TimeoutError(f"{contender.name} cannot read {contender.place.service}")
    return team[-1].heard_at - started


def delay(team: Team, written: Written, patience: float = 30) -> float | None:
    """Seconds from the write until the last of the team heard of it, or None if one did not."""

    def all_have_it() -> bool:
        return all(
            c.heard_at > written.sent_at and c.port_of(written.id) == written.port for c in team
        )

    if not _wait(all_have_it, written.sent_at + patience):
        return None
    return max(contender.heard_at for contender in team) - written.sent_at


def cpu(team: Team) -> float:
    """Seconds used so far, programs included, but not by the thread that answers questions."""
    seconds = time.process_time() - time.thread_time()
    if multiprocessing.parent_process():
        seconds += sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())
    return seconds


def complained_at(team: Team) -> float:
    return team[0].complained_at
