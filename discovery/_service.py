"""A watcher that can also choose an instance."""

from collections.abc import Callable

from ._instance import Instance
from ._process import PerProcess
from ._routing.balancer import Balancer
from ._runtime import Runtime
from ._target import Service
from ._watcher import Watcher


class ServiceWatcher(Watcher[Instance]):
    """`balancer` is what `select` and the HTTP adapters use. Make a `Balancer` for other rules."""

    _of_service = True

    def __init__(
        self, target: Service, runtime: PerProcess[Runtime], on_close: Callable[[], object]
    ) -> None:
        super().__init__(target, runtime, on_close)
        self.balancer = Balancer(self)

    def select(self, key: str | bytes | None = None, *, max_age: float | None = None) -> Instance:
        """An instance by weighted round robin, or by consistent hashing of `key`.

        Draining instances are skipped. Raises `NoInstances`.
        """
        return self.balancer.select(key, max_age=max_age)
