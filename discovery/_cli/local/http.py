"""A plain HTTP request to a local server, which ignores the environment's proxy settings."""

import http.client
import ssl
from collections.abc import Mapping

from .cluster import HOST


def request(
    port: int,
    path: str,
    method: str = "GET",
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 2.0,
    tls: ssl.SSLContext | None = None,
) -> tuple[int, bytes]:
    """Return the response's status and body, or 0 and the error's text if the request fails."""
    connection = http.client.HTTPConnection(HOST, port, timeout=timeout)
    if tls:
        connection = http.client.HTTPSConnection(HOST, port, timeout=timeout, context=tls)
    try:
        connection.request(method, path, body, dict(headers or {}))
        response = connection.getresponse()
        return response.status, response.read()
    except (OSError, http.client.HTTPException) as error:
        return 0, repr(error).encode()
    finally:
        connection.close()
