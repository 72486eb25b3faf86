"""Throw-away etcd and Consul clusters on loopback, for the demo, the tests and the benchmarks."""

from .cluster import Cluster, Server
from .consul import ConsulCluster
from .etcd import EtcdCluster

__all__ = ["Cluster", "ConsulCluster", "EtcdCluster", "Server"]
