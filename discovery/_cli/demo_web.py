"""The demo's service: an HTTP server that registers itself."""

import http.server
import threading
from typing import Any

from discovery import Client, Instance
from discovery.toolkit import Harness

from .local.cluster import HOST


class WebServer:
    """A real HTTP server on loopback that answers with its name."""

    def __init__(self, name: str, service: str, url: str, ttl: float) -> None:
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(name.encode())

            def log_message(self, format: str, *args: Any) -> None:
                """Log nothing, so that only the demo prints."""

        self._server = http.server.HTTPServer((HOST, 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], name=name).start()
        self._client = Client(url, ttl=ttl)
        self._client.register(Instance(service, HOST, self._server.server_port, id=name))

    def crash(self) -> None:
        """Stop without telling the registry, as after kill -9."""
        Harness(self._client).crash()
        self._stop_serving()

    def close(self) -> None:
        self._client.close()
        self._stop_serving()

    def _stop_serving(self) -> None:
        self._server.shutdown()
        self._server.server_close()
