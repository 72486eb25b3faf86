"""TLS options, which the backends share."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from discovery.backend import ConfigError, Unavailable
from discovery.toolkit import parse_flag, read_text

OPTIONS = ("ca_file", "cert_file", "key_file", "server_name")

Pem = str | bytes
"""A file's path, or what the file would hold."""


@attrs.frozen(repr=False)
class Tls:
    """TLS settings. `context` rereads the files each time, so rotating them needs no restart."""

    ca_file: Pem | None = None
    cert_file: Pem | None = None
    key_file: Pem | None = None
    server_name: str | None = None
    ca_path: str | None = None
    verify: bool = True

    @classmethod
    def of(cls, options: Mapping[str, str]) -> "Tls":
        if ("cert_file" in options) != ("key_file" in options):
            raise ConfigError("a client certificate needs both cert_file and key_file")
        names = [name for name in (*OPTIONS, "ca_path") if name in options]
        verify = parse_flag("verify", options.get("verify", "true"))
        return cls(verify=verify, **{name: os.path.expanduser(options[name]) for name in names})

    def fingerprint(self) -> list[object]:
        paths = [self.ca_file, self.ca_path, self.cert_file, self.key_file]
        paths += [os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")]
        named = (os.path.abspath(each) if isinstance(each, str) else each for each in paths)
        return [self.server_name, self.verify, *named]

    @property
    def credential_files(self) -> list[str]:
        return [self.cert_file] if isinstance(self.cert_file, str) else []

    def context(self) -> ssl.SSLContext:
        try:
            with _as_pem(self.ca_file) as ca_file:
                context = ssl.create_default_context(cafile=ca_file, capath=self.ca_path)
        except (OSError, UnicodeError) as error:
            raise Unavailable(
                f"cannot load the ca_file {_name(self.ca_file)} as PEM: {error}"
            ) from None
        try:
            with _as_pem(self.cert_file) as cert_file, _as_pem(self.key_file) as key_file:
                if cert_file:  # with a password given, OpenSSL never asks at the terminal
                    context.load_cert_chain(cert_file, key_file, password="")
        except (OSError, UnicodeError) as error:
            raise Unavailable(
                f"cannot load the cert_file {_name(self.cert_file)} with the unencrypted key_file"
                f" {_name(self.key_file)} as PEM: {error}"
            ) from None
        # Verify as Go does, on every Python version. Accept the minimal CA certificates from etcd's
        # and Consul's guides, which 3.13 would refuse, and an intermediate CA without its root.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _name(pem: Pem | None) -> str:
    return "that is given as data" if isinstance(pem, bytes) else repr(pem)


@contextlib.contextmanager
def _as_pem(pem: Pem | None) -> Iterator[str | None]:
    """Yield a path from which OpenSSL can load the PEM, or None if there is none.

    OpenSSL takes only a path, and reads neither UTF-16 nor indented lines. Anything else is cleaned
    up and written to an unnamed file, which exists only in memory if Python has `memfd_create`.
    """
    text = pem.decode() if isinstance(pem, bytes) else read_text(pem) if pem else ""
    tidy = [line.strip().encode(errors="surrogateescape") for line in text.splitlines()]
    if pem is None or (isinstance(pem, str) and tidy == Path(pem).read_bytes().splitlines()):
        yield pem
    else:
        in_memory = getattr(os, "memfd_create", None)
        with open(in_memory("pem"), "wb") if in_memory else tempfile.TemporaryFile() as file:
            file.write(b"\n".join([*tidy, b""]))
            file.seek(0)
            yield f"/dev/fd/{file.fileno()}"
