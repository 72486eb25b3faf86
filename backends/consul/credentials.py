"""The token and the basic login that go with each request."""

import base64
import os
from collections.abc import Mapping

from .. import variables
from ..tokens import Token


class Credentials:
    def __init__(self, options: Mapping[str, str]) -> None:
        self.variables = ["CONSUL_HTTP_AUTH"]
        # As with the consul command, options override variables, and a file overrides a token.
        if "token" not in options and "token_file" not in options:
            self.variables += ["CONSUL_HTTP_TOKEN", "CONSUL_HTTP_TOKEN_FILE"]
            options = {
                "token": variables.text("CONSUL_HTTP_TOKEN"),
                "token_file": variables.text("CONSUL_HTTP_TOKEN_FILE"),
            }
        self.token = Token(options.get("token", ""), options.get("token_file", ""))
        login = variables.text("CONSUL_HTTP_AUTH")
        if login and ":" not in login:
            login += ":"  # a user without a password
        self._basic = login and base64.b64encode(os.fsencode(login))

    def fingerprint(self) -> list[object]:
        return [*self.token.fingerprint(), self._basic or None]

    def headers(self) -> dict[str, str]:
        headers = {"X-Consul-Token": token} if (token := self.token.read()) else {}
        if self._basic:
            headers["Authorization"] = f"Basic {self._basic.decode()}"
        return headers
