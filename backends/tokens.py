"""A token that goes with each request."""

import os

from discovery.backend import AccessDenied, ConfigError
from discovery.toolkit import parse_text, read_text


class Token:
    """It is given, or in a file. A file comes first, and there may be neither."""

    def __init__(self, given: str = "", file: str = "") -> None:
        if not _fits_a_header(given):
            raise ConfigError("the token has characters that no token has")
        self.file = file and os.path.abspath(os.path.expanduser(file))
        self.last = self._given = given

    def fingerprint(self) -> list[object]:
        """A file counts by its path, so that it stays the same when the token in it is rotated."""
        return [self._given, self.file]

    def read(self) -> str:
        """A file is read each time, so a rotation needs no restart. On failure the last is kept."""
        if not self.file:
            return self.last
        try:
            token = parse_text("token", read_text(self.file))
            problem = "" if token and _fits_a_header(token) else "it does not hold just a token"
        except ValueError:
            problem = "it does not hold just a token"
        except OSError as error:
            problem = error.strerror or "it cannot be read"
        if not problem:
            self.last = token
        elif not self.last:
            raise AccessDenied(f"cannot use the token_file {self.file!r}: {problem}")
        return self.last


def _fits_a_header(token: str) -> bool:
    return token.isascii() and token.isprintable()
