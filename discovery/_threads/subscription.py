"""The handle on a listener."""

from collections.abc import Callable


class Subscription:
    """A handle on a listener. Close it, or use it in `with`, to stop the calls to the listener."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel

    def close(self) -> None:
        """Stop calling the listener. A call that is under way is not waited for."""
        self._cancel()

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
