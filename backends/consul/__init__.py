"""`consul://`, `consul+https://` and `consul+unix://`, over an agent's HTTP API."""

from .backend import ConsulBackend

__all__ = ["ConsulBackend"]
