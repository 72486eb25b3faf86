"""The handle on a registered instance."""

from ._claim import Claim
from ._clock import now
from ._errors import AccessDenied, Closed, NotReady, explain
from ._keeper import Keeper
from ._runtime import GOODBYE
from ._settings import seconds
from ._status import RegistrationState, RegistrationStatus


class Registration:
    """Keeps an instance in the registry for as long as this process renews it."""

    def __init__(self, keeper: Keeper, claim: Claim) -> None:
        self._keeper = keeper
        self._claim = claim

    @property
    def status(self) -> RegistrationStatus:
        return self._claim.status(now(), self._keeper.settings.ttl)

    def wait_ready(self, timeout: float | None = 5.0) -> None:
        """Wait until others can see it. Raise `NotReady` with the cause, or `AccessDenied`."""
        deadline = now() + (float("inf") if timeout is None else seconds("timeout", timeout))
        with self._keeper.changed:
            while (status := self.status).state is not RegistrationState.VISIBLE:
                error = status.last_error
                if status.state is RegistrationState.CLOSED:
                    raise Closed(f"{self._claim.key} is closed: register it again")
                if isinstance(error, AccessDenied):
                    raise AccessDenied(f"cannot register {self._claim.key}: {error}") from error
                if now() >= deadline:
                    raise NotReady(f"{self._claim.key} is not visible: {explain(error)}") from error
                self._keeper.changed.wait(min(deadline - now(), 3600))

    def close(self) -> None:
        self._keeper.retract([self._claim], GOODBYE)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
