"""Keeping a client to one registry, even if its URL names endpoints of several."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterable

from .._config import Endpoint
from .._model import Unavailable
from .._threads import CallbackPool, Scheduler, jitter
from ..backend import Backend, Connection
from .failover import Failover, Link

log = logging.getLogger("discovery")

MAX_SURVEY_PAUSE = 600.0

Names = frozenset[str]
"""A registry's ids. Two sets that overlap are the same registry, and an empty set is unknown."""


def _names(connection: Connection, timeout: float) -> Names:
    found = connection.registry_id(timeout)
    return frozenset([found] if isinstance(found, str) else found or ())


class IdentityGuard:
    """Ties a client to the registry of the first endpoint that answers, and refuses any other.

    A rebuilt registry may have a new id. The client follows it if an endpoint that had the old id
    now has the new one, and more endpoints report the new id than the old. To know which endpoints
    had the old id, the guard asks each once in the background.
    """

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        pool: CallbackPool,
        parent: "IdentityGuard | None",
    ) -> None:
        self.registry: Names = parent.registry if parent else frozenset()
        self.ours: frozenset[Endpoint] = parent.ours if parent else frozenset()
        """The endpoints that have been seen to belong to the client's registry."""
        self._foreign: frozenset[Endpoint] = frozenset()
        self._links = Failover(backend)
        self._timeout = backend.settings.timeout
        self._scheduler = scheduler
        self._pool = pool
        self._lock = threading.RLock()
        self._surveying = False
        self._survey_pause = backend.settings.ttl

    def admit(self, link: Link, timeout: float) -> None:
        """Raise `Unavailable` if the link leads to another registry."""
        if len(self._links) == 1 or not (found := _names(link.connection, timeout)):
            return
        if not self.fits(found) and link.endpoint in self.ours and self._most_say(link, found):
            log.warning("%s has been replaced by %s: following it", min(self.registry), min(found))
            self.registry = found
        if refusal := self._note(link.endpoint, found):
            raise Unavailable(refusal)
        if not self._surveying:
            self._surveying = True
            # A client that only writes keys has no thread, and gets none for this.
            self._scheduler.after(0, self._survey_soon, start=False)

    def fits(self, names: Collection[str]) -> bool:
        """Whether `names` may belong to the client's registry."""
        return not (names and self.registry and self.registry.isdisjoint(names))

    def adopt(self, registry: Collection[str], endpoints: Collection[str]) -> None:
        """Take over what the guard at the other end of a relay's socket has found out."""
        if registry:
            with self._lock:
                self.registry = frozenset(registry)
                self.ours |= {each for each in self._links.endpoints if str(each) in endpoints}

    def close(self) -> None:
        self._links.close()

    def _note(self, endpoint: Endpoint, found: Names) -> str | None:
        """Record an endpoint's registry. Return why the endpoint must not be used, or None."""
        with self._lock:
            if self.fits(found):
                self.registry = found  # its servers may have changed since
                self.ours |= {endpoint}
                return None
            is_new = endpoint not in self._foreign
            self._foreign |= {endpoint}
        refusal = (
            f"{endpoint} is not used, because it belongs to {min(found)} and this client follows"
            f" {min(self.registry)}. Name only one registry's endpoints in the URL."
        )
        if is_new:
            log.warning("%s", refusal)
        return refusal

    def _most_say(self, link: Link, found: Names) -> bool:
        others = [each for each in self._links.endpoints if each != link.endpoint]
        answers = [found, *self._ask(each for each in others if each in self.ours).values()]
        new, old = (sum(bool(each & names) for each in answers) for names in (found, self.registry))
        return new > old

    def _survey_soon(self) -> None:
        self._pool.submit(self._survey)

    def _survey(self) -> None:
        unknown = set(self._links.endpoints) - self.ours - self._foreign
        answers = self._ask(unknown)
        for endpoint, found in answers.items():
            if found:
                self._note(endpoint, found)
        if len(answers) < len(unknown) and not self._links.closed:
            self._scheduler.after(jitter(self._survey_pause), self._survey_soon)
            self._survey_pause = min(2 * self._survey_pause, MAX_SURVEY_PAUSE)

    def _ask(self, endpoints: Iterable[Endpoint]) -> dict[Endpoint, Names]:
        """The registry of each endpoint that answers."""
        answers = {}
        for endpoint in endpoints:
            with contextlib.suppress(Exception), self._links.direct(endpoint) as link:
                answers[endpoint] = _names(link.connection, self._timeout)
        return answers
