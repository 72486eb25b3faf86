"""Call services by name with `httpx`: `httpx.Client(transport=ServiceTransport(client))`."""

from .._extras import needing

with needing("httpx", is_extra=True):
    from ._async import AsyncServiceTransport
    from ._routing import ServiceUnavailable
    from ._sync import ServiceTransport

__all__ = ["AsyncServiceTransport", "ServiceTransport", "ServiceUnavailable"]
