"""Settings for Kubernetes."""

import attrs

from discovery.backend import (
    Backend,
    Capability,
    ConfigError,
    Connection,
    Endpoint,
    Record,
    Service,
    Settings,
    Target,
)

from . import names
from .api import Api
from .config import find_cluster
from .connection import KubernetesConnection
from .leases import Leases

_LACKING = {
    Capability.KEYS: "has no keys",
    Capability.TRANSACTIONS: "has no keys, and so no transactions",
    Capability.SESSIONS: "has no sessions",
    Capability.MEMBERS: "does not list its members",
    Capability.REGISTRATION: (
        "does registration and draining itself: it lists a Pod while that is ready, and drains one"
        " that is deleted"
    ),
}


class KubernetesBackend(Backend):
    scope_options = ("namespace",)
    options = ("kubeconfig", "context", "namespace")
    capabilities = frozenset([Capability.LOCKS])

    def __init__(self, settings: Settings) -> None:
        url, options = settings.url, settings.options
        if url.hosts or url.transport:
            raise ConfigError(
                "kubernetes:// takes its server from the Pod or from a kubeconfig. To choose, write"
                " kubernetes://?context=NAME&namespace=NAME"
            )
        if settings.decode:
            raise ConfigError("kubernetes:// takes no decode=: every endpoint has the same format")
        self._cluster = find_cluster(options.get("kubeconfig"), options.get("context"))
        namespace = names.check_namespace(options.get("namespace") or self._cluster.namespace)
        super().__init__(attrs.evolve(settings, options={**options, "namespace": namespace}))
        self.endpoints = (self._cluster.endpoint,)
        self._leases = Leases(namespace)

    def connect(self, endpoint: Endpoint) -> Connection:
        return KubernetesConnection(Api(self._cluster, self.settings), self.settings, self._leases)

    def identity(self) -> str:
        return f"{super().identity()} {self._cluster.base_path}".strip()

    def fingerprint(self) -> str:
        credentials = self._cluster.credentials.fingerprint()
        return repr([self.identity(), self._cluster.endpoint.transport, credentials])

    def credential_files(self) -> list[str]:
        return self._cluster.credentials.files()

    def require(self, capability: Capability) -> None:
        if capability in _LACKING:
            raise ConfigError(f"Kubernetes {_LACKING[capability]}.")

    def lock_name(self, name: str) -> str:
        return name

    def check(self, subject: Target | Record) -> None:
        super().check(subject)
        assert isinstance(subject, Service)
        names.split_service(subject.name, "default")
