"""A watcher that can also choose an instance."""

import itertools
from collections.abc import Callable

from ._errors import NoInstances
from ._instance import Instance
from ._process import PerProcess
from ._runtime import Runtime
from ._snapshot import Snapshot
from ._watcher import Watcher
from .backend import Service


class ServiceWatcher(Watcher[Instance]):
    def __init__(
        self, target: Service, runtime: PerProcess[Runtime], on_close: Callable[[], object]
    ) -> None:
        super().__init__(target, runtime, on_close)
        self._turns = itertools.count()
        self._rotation: tuple[Snapshot[Instance] | None, tuple[Instance, ...]] = (None, ())

    def select(self, *, max_age: float | None = None) -> Instance:
        """The next instance that is not draining, in turn. Raises `NoInstances`."""
        snapshot = self.snapshot(max_age)
        source, rotation = self._rotation
        if source is not snapshot:
            rotation = tuple(each for each in snapshot.values() if not each.draining)
            self._rotation = snapshot, rotation
        if not rotation:
            reason = f"all {len(snapshot)} are draining" if snapshot else "none is registered"
            raise NoInstances(f"{self._target} has no instance to select: {reason}")
        return rotation[next(self._turns) % len(rotation)]
