"""A token that goes with each request."""

import os

from discovery.backend import AccessDenied, ConfigError
from discovery.toolkit import parse_text, read_text

_NO_TOKEN = "it is empty, or holds something other than one token"


class Token:
    """A token that is given directly or read from a file. The file wins, and both are optional."""

    def __init__(self, given: str = "", file: str = "") -> None:
        if not _fits_a_header(given):
            raise ConfigError("the token must have only printable ASCII characters")
        self.file = file and os.path.abspath(os.path.expanduser(file))
        self.last = self._given = given

    def fingerprint(self) -> list[object]:
        """Identify the token. A file is identified by its path, which a rotation leaves alone."""
        return [self._given, self.file]

    def read(self) -> str:
        """Return the token, or the last good one if the file has become unusable."""
        # The file is read on every call, so that rotating the token needs no restart.
        if not self.file:
            return self.last
        try:
            token = parse_text("token", read_text(self.file))
            problem = "" if token and _fits_a_header(token) else _NO_TOKEN
        except ValueError:
            problem = _NO_TOKEN
        except OSError as error:
            problem = error.strerror or "it cannot be read"
        if not problem:
            self.last = token
        elif not self.last:
            raise AccessDenied(f"cannot use the token_file {self.file!r}: {problem}")
        return self.last


def _fits_a_header(token: str) -> bool:
    return token.isascii() and token.isprintable()
