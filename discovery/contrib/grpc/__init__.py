"""Call services by name over gRPC: `Stub(channel(client, "api", port="grpc"))`."""

from .._extras import needing

with needing("grpc", is_extra=True):
    from ._channel import channel
    from ._errors import ServiceUnavailable

__all__ = ["ServiceUnavailable", "channel"]
