"""Finding the cluster and the credentials: a Pod's service account, or else a kubeconfig."""

import base64
import binascii
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import attrs
import msgspec

from discovery import DiscoveryError
from discovery.backend import ConfigError, Endpoint, parse_endpoints
from discovery.toolkit import join_address, read_text

from .. import variables
from ..tokens import Token
from ..transport.tls import Pem, Tls
from .credentials import Command, Credentials, Plugin

T = TypeVar("T")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_FILE_BYTES = 2**22
_UNSUPPORTED = ("proxy-url", "auth-provider", "username", "password", "as", "as-uid", "as-groups")


class Cluster(NamedTuple):
    endpoint: Endpoint
    base_path: str
    namespace: str
    credentials: Credentials


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None
    namespace: str | None = None


class _Server(msgspec.Struct, rename="kebab"):
    server: str
    tls_server_name: str | None = None
    insecure_skip_tls_verify: bool = False
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None


class _User(msgspec.Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Command | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


def find_cluster(kubeconfig: str | None, context: str | None) -> Cluster:
    host = variables.text("KUBERNETES_SERVICE_HOST")
    if host and not (kubeconfig or context) and (SERVICE_ACCOUNT / "token").exists():
        return _in_pod(host)
    listed = kubeconfig or variables.text("KUBECONFIG") or "~/.kube/config"
    paths = [listed] if kubeconfig else filter(None, listed.split(os.pathsep))
    files = [Path(os.path.abspath(os.path.expanduser(each))) for each in paths]
    try:
        if not (files := [each for each in files if os.path.exists(each)]):
            hint = "this Pod has no service account token" if host else "this is not a Pod"
            raise ConfigError("it does not exist" + ("" if kubeconfig else f", and {hint}"))
        return _from_kubeconfig({each: _load(each) for each in files}, context)
    except (DiscoveryError, OSError) as error:
        raise ConfigError(f"cannot use the kubeconfig {listed}: {error}") from None


def _in_pod(host: str) -> Cluster:
    port = variables.text("KUBERNETES_SERVICE_PORT") or "443"
    address = join_address(host, 0).removesuffix("0") + port
    (endpoint,) = parse_endpoints(address, "kubernetes", "https", 443)
    tls, token = Tls(str(SERVICE_ACCOUNT / "ca.crt")), Token(file=str(SERVICE_ACCOUNT / "token"))
    try:
        namespace = read_text(str(SERVICE_ACCOUNT / "namespace")).strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read this Pod's namespace: {error}") from None
    return Cluster(endpoint, "", namespace, Credentials(tls, token))


def _load(path: Path) -> _File:
    """Parse a kubeconfig. Errors never quote the file, because it holds secrets."""
    import yaml  # imported late, since a client in a Pod does not need it

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is not a plain file of at most {MAX_FILE_BYTES} bytes")
    try:
        text = read_text(str(path))
        is_json = text.lstrip().startswith("{")  # JSON, unlike YAML, may be indented with tabs
        document = msgspec.json.decode(text) if is_json else yaml.safe_load(text)
        return msgspec.convert(document or {}, _File)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is invalid: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{path} is not valid YAML{where}") from None


def _from_kubeconfig(files: dict[Path, _File], name: str | None) -> Cluster:
    name = name or next(filter(None, (each.current_context for each in files.values())), None)
    if not name:
        raise ConfigError("it has no current-context: set one, or give context=")
    context, _ = _entry(files, "context", name, _Context)
    server, folder = _entry(files, "cluster", context.cluster, _Server)
    endpoint, base_path = _parse_server(server.server)
    authority = _pem(folder, server.certificate_authority, server.certificate_authority_data)
    tls = Tls(authority, server_name=server.tls_server_name)
    tls = attrs.evolve(tls, verify=not server.insecure_skip_tls_verify)
    credentials = Credentials(tls, Token())
    if context.user and endpoint.transport == "https":  # like kubectl, send secrets only over TLS
        credentials = _credentials(*_entry(files, "user", context.user, _User), server, tls)
    credentials.check()
    return Cluster(endpoint, base_path, context.namespace or "default", credentials)


def _entry(files: dict[Path, _File], kind: str, name: str, shape: type[T]) -> tuple[T, Path]:
    """Return the first entry of this kind and name, and the folder its paths are relative to."""
    entries = [(each, path) for path, f in files.items() for each in getattr(f, f"{kind}s") or ()]
    for entry, path in entries:
        if entry.get("name") == name:
            try:
                found = msgspec.convert(fields := entry.get(kind) or {}, shape)
            except msgspec.ValidationError as error:
                raise ConfigError(f"the {kind} {name!r} is invalid: {error}") from None
            if field := next(filter(fields.get, _UNSUPPORTED), None):
                raise ConfigError(f"the {kind} {name!r} has {field!r}, which is not supported")
            return found, path.parent
    known = ", ".join(repr(each.get("name")) for each, _ in entries) or "none"
    raise ConfigError(f"it has no {kind} {name!r}. It has {known}.")


def _parse_server(url: str) -> tuple[Endpoint, str]:
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        port = {"http": 80, "https": 443}[parts.scheme]
        (endpoint,) = parse_endpoints(parts.netloc, "kubernetes", parts.scheme, port)
    except (ValueError, KeyError):
        raise ConfigError("the cluster's server is not a URL such as https://host:6443") from None
    return endpoint, parts.path.rstrip("/")


def _credentials(user: _User, folder: Path, server: _Server, tls: Tls) -> Credentials:
    certificate = _pem(folder, user.client_certificate, user.client_certificate_data)
    key = _pem(folder, user.client_key, user.client_key_data)
    if key and not certificate:
        raise ConfigError("the user has a client key, but has no certificate")
    tls = attrs.evolve(tls, cert_file=certificate, key_file=key)
    if user.exec and not (user.token or user.token_file or certificate):
        return Plugin(tls, user.exec, folder, server.server)
    token_file = str(folder / user.token_file) if user.token_file else ""
    return Credentials(tls, Token((user.token or "").strip(), token_file))


def _pem(folder: Path, path: str | None, data: str | None) -> Pem | None:
    try:
        return base64.b64decode(data) if data else str(folder / path) if path else None
    except (binascii.Error, ValueError):
        raise ConfigError("a certificate or a key in it is not base64") from None
