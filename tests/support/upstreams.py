"""HTTP servers for requests to be routed to."""

import http.client
import socket
import ssl
import time

import httpx
import requests

from testbed.cable import Listener
from testbed.meddlers import http_reply

URL = "http://api.service/"
FAILURE = (requests.RequestException, httpx.TransportError)


class Upstream(Listener):
    """Answers with its port. `behaviour` is a status, "hang up", "hang" or "break off"."""

    def __init__(self, behaviour=200, certificate=None):
        super().__init__()
        self.behaviour = behaviour
        self.moved_to = "/there"
        self.delay = 0.0
        self._era, self._forgotten = 0, None
        self.requests, self.headers = [], []
        self._tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if certificate:
            certificate.configure_cert(self._tls)

    @property
    def connections(self):
        return len(self._open)

    def forget(self, behaviour):
        """The connections that it has now behave so, as if a NAT on the way had forgotten them."""
        self._era, self._forgotten = self._era + 1, behaviour

    def serve(self, client):
        if not self._tls:
            return self._converse(client)
        with self._tls.wrap_socket(client.dup(), server_side=True) as secure:
            return self._converse(secure)

    def _converse(self, client):
        era = self._era
        with client.makefile("rb") as file:
            while line := file.readline().decode():
                headers = http.client.parse_headers(file)
                self.requests.append((line.split()[:2], headers["Host"], _body(file, headers)))
                self.headers.append(headers)
                behaviour = self.behaviour if era == self._era else self._forgotten
                time.sleep(self.delay)
                if behaviour == "hang":
                    continue
                if behaviour == "break off":
                    client.sendall(http_reply(200, b"whole")[:-2])
                if isinstance(behaviour, str):
                    return client.shutdown(socket.SHUT_RDWR)
                moved = [("Location", self.moved_to)] if "/moved" in line else []
                status = 307 if moved else behaviour
                client.sendall(http_reply(status, b"%d" % self.port, moved))
        return None


def fail_all(balancer):
    """Have a balancer eject a service of three instances."""
    for _ in range(9):
        balancer.attempt(balancer.select()).fail()


def _body(file, headers):
    if headers["Transfer-Encoding"] != "chunked":
        return file.read(int(headers.get("Content-Length", 0)))
    body = b""
    while chunk := file.read(int(file.readline() or b"0", 16) + 2)[:-2]:
        body += chunk
    return body


def reserve_port(keep):
    """A port that refuses connections until a server with SO_REUSEADDR listens on it."""
    holder = keep(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
