"""`etcd://` and `etcd+https://`, over the v3 gRPC API."""

from .backend import EtcdBackend

__all__ = ["EtcdBackend"]
