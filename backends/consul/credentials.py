"""The token and the basic login that go with each request."""

import base64
import os
from collections.abc import Mapping

from discovery.backend import AccessDenied, ConfigError
from discovery.toolkit import parse_text, read_text

from .. import variables


class Credentials:
    def __init__(self, options: Mapping[str, str]) -> None:
        # As with the consul command: arguments beat variables, and a file beats a token.
        if "token" not in options and "token_file" not in options:
            options = {
                "token": variables.text("CONSUL_HTTP_TOKEN"),
                "token_file": variables.text("CONSUL_HTTP_TOKEN_FILE"),
            }
        self.file = os.path.expanduser(options.get("token_file", ""))
        self.token = self._given_token = options.get("token", "")
        if not _fits_a_header(self.token):
            raise ConfigError("the token has characters that no Consul token has")
        login = variables.text("CONSUL_HTTP_AUTH")
        if login and ":" not in login:
            login += ":"  # a user without a password
        self._basic = login and base64.b64encode(os.fsencode(login))

    def fingerprint(self) -> list[object]:
        """A file counts by its path, so that it stays the same when the token in it is rotated."""
        return [self._given_token, self.file and os.path.abspath(self.file), self._basic or None]

    def headers(self) -> dict[str, str]:
        if self.file:
            self._read(self.file)
        headers = {"X-Consul-Token": self.token} if self.token else {}
        if self._basic:
            headers["Authorization"] = f"Basic {self._basic.decode()}"
        return headers

    def _read(self, path: str) -> None:
        """Read for each request, so a rotation needs no restart. On failure the last is kept."""
        try:
            token = parse_text("token", read_text(path))
            problem = "" if token and _fits_a_header(token) else "it does not hold just a token"
        except ValueError:
            problem = "it does not hold just a token"
        except OSError as error:
            problem = error.strerror or "it cannot be read"
        if not problem:
            self.token = token
        elif not self.token:
            raise AccessDenied(f"cannot use the token_file {path!r}: {problem}")


def _fits_a_header(token: str) -> bool:
    return token.isascii() and token.isprintable()
