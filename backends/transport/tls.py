"""TLS options, which etcd and Consul share."""

import os
import ssl
from collections.abc import Mapping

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
        paths = [self.ca_file, self.ca_path, self.cert_file, self.key_file]
        paths += [os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")]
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
        # As Go does, whatever the Python: the plain authorities of etcd's and Consul's guides are
        # accepted, which 3.13 would refuse, and so is an intermediate one without its root.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
