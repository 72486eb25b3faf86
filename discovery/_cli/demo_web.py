"""The web server that the demo sends its requests to."""

import http.server
import threading
from typing import Any

from .local.cluster import HOST


class WebServer:
    """A real HTTP server on loopback that answers with its name."""

    def __init__(self, name: str) -> None:
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(name.encode())

            def log_message(self, format: str, *args: Any) -> None:
                """Log nothing, so that only the demo prints."""

        self._server = http.server.HTTPServer((HOST, 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], name=name).start()
        self.port = self._server.server_port

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
