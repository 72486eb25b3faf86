"""Throw-away registries on loopback, for the demo, the tests and the benchmarks."""

from .cluster import Cluster, Server
from .consul import ConsulCluster
from .etcd import EtcdCluster
from .kubernetes import KubernetesCluster

__all__ = ["Cluster", "ConsulCluster", "EtcdCluster", "KubernetesCluster", "Server"]
