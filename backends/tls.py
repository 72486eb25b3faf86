"""TLS options, which etcd and Consul share."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path

import attrs

from discovery.backend import ConfigError, Unavailable
from discovery.toolkit import parse_flag

OPTIONS = ("ca_file", "cert_file", "key_file", "server_name")


def with_environment(options: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Fill in options from the variables that stand for them. An empty variable is unset."""
    found = {name: os.environ.get(variable, "") for name, variable in variables.items()}
    return {**{name: value for name, value in found.items() if value}, **options}


@attrs.frozen
class Tls:
    """The files are read for each new connection, so rotating them needs no restart."""

    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None
    ca_path: str | None = None
    verify: bool = True

    @classmethod
    def of(cls, options: Mapping[str, str]) -> "Tls":
        if ("cert_file" in options) != ("key_file" in options):
            raise ConfigError("a client certificate needs both cert_file and key_file")
        names = (*OPTIONS, "ca_path")
        verify = parse_flag("verify", options.get("verify", "true"))
        return cls(verify=verify, **{name: options[name] for name in names if name in options})

    def fingerprint(self) -> list[object]:
        paths = (self.ca_file, self.ca_path, self.cert_file, self.key_file)
        return [self.server_name, self.verify, *(path and os.path.abspath(path) for path in paths)]

    @property
    def credential_files(self) -> list[str]:
        return [self.cert_file] if self.cert_file else []

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file, capath=self.ca_path)
        except OSError as error:
            raise Unavailable(f"cannot load the ca_file {self.ca_file!r}: {error}") from None
        try:
            if self.cert_file:  # with a password given, OpenSSL never asks at the terminal
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise Unavailable(
                f"cannot load the cert_file {self.cert_file!r} with the unencrypted key_file"
                f" {self.key_file!r}: {error}"
            ) from None
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def pems(self) -> list[bytes | None]:
        """The authority, the key and the certificate, in the order that gRPC takes them."""
        self.context()  # gRPC would only log what is wrong with them
        # Left to itself, gRPC trusts the authorities that it ships with, and not the system's.
        own = os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        authority = self.ca_file or own or ssl.get_default_verify_paths().cafile
        paths = (authority, self.key_file, self.cert_file)
        return [_read(path) if path else None for path in paths]


def _read(path: str) -> bytes:
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise Unavailable(f"cannot read a TLS file: {error}") from None
    if not contents:  # gRPC aborts the process if it gets a certificate without a key
        raise Unavailable(f"the TLS file {path!r} is empty. It may be in the middle of a rotation.")
    return contents
