"""The credentials for requests: fixed ones, or those that a kubeconfig's exec plugin prints."""

import base64
import contextlib
import datetime
import math
import os
import re
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import attrs
import msgspec

from discovery.backend import AccessDenied, ConfigError, Unavailable
from discovery.toolkit import PerProcess

from ..tokens import Token
from ..transport.tls import Tls

POLL = 0.02
MAX_RUN = 60.0
MAX_OUTPUT = 2**17
_SECRET = re.compile(r"(?<=token[=:]) ?\S+|(?<=secret[=:]) ?\S+|[\w+/=.-]{32,}", re.IGNORECASE)
MAX_PAUSE = 30.0  # the most seconds between runs of a plugin that gives nothing usable
# Variables with these prefixes select a plugin's user. Clients that differ in them share no relay.
_IDENTIFYING = ("HOME", "KUBE", "AWS_", "AZURE_", "AAD_", "GOOGLE_", "CLOUDSDK_", "TELEPORT_")


class Login(NamedTuple):
    token: str
    tls: Tls


class Credentials:
    def __init__(self, tls: Tls, token: Token) -> None:
        self.tls = tls
        self._token = token

    def get(self, timeout: float, give_up: Callable[[], bool]) -> Login:
        return Login(self._token.read(), self.tls)

    def judged(self, login: Login, *, accepted: bool) -> None:
        """Record whether the server accepted the login."""

    def rest(self) -> None:
        """Stop any work that no request waits for. This is called when a connection closes."""

    def check(self) -> None:
        """Raise a `DiscoveryError` if one of its files cannot be used."""
        self._token.read()
        self.tls.context()

    def fingerprint(self) -> list[object]:
        return [*self.tls.fingerprint(), *self._token.fingerprint()]

    def files(self) -> list[str]:
        return [*self.tls.credential_files, *filter(None, [self._token.file])]


class _Variable(msgspec.Struct):
    name: str
    value: str


class Command(msgspec.Struct, rename="camel"):
    """A kubeconfig's `exec`."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime.datetime | None = None


class _Output(msgspec.Struct):
    status: _Status


class _Run:
    """One run of an exec plugin. It needs no thread, because callers poll `result`."""

    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        self._ends_at = time.monotonic() + MAX_RUN
        self._printed = self._said = b""
        self._process = process = subprocess.Popen(
            arguments,
            env=environment,
            stdin=nothing,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        weakref.finalize(self, _end, process)

    def result(self) -> _Status | None:
        """Return the credentials that the plugin printed, or None while it is still running.

        Raises `ValueError` if it failed. The message never quotes the plugin's standard output.
        """
        process, has_ended = self._process, self._process.poll() is not None
        self._printed = (self._printed + _read(process.stdout))[:MAX_OUTPUT]
        self._said = (self._said + _read(process.stderr))[-MAX_OUTPUT:]
        if not has_ended:
            if time.monotonic() < self._ends_at:
                return None
            raise ValueError(f"it did not end within {MAX_RUN:g} s")
        if process.returncode:
            said = _SECRET.sub("...", " ".join(self._said.decode(errors="replace").split()))
            raise ValueError(f"it exited with {process.returncode}: {said[-300:]}")
        try:
            return msgspec.json.decode(self._printed, type=_Output).status
        except (msgspec.DecodeError, UnicodeError):
            raise ValueError("it did not print an ExecCredential") from None


def _read(pipe: IO[bytes] | None) -> bytes:
    """Read what the pipe holds without blocking, since a child of the plugin may keep it open."""
    assert pipe
    os.set_blocking(pipe.fileno(), False)
    return pipe.read(MAX_OUTPUT) or b""


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process, contextlib.suppress(ProcessLookupError):
        if process.poll() is None:  # in a forked child, poll() never returns None
            os.killpg(process.pid, signal.SIGKILL)


@attrs.define
class _Cache:
    login: Login | None = None
    expires_at: float = math.inf
    """When the login expires. It is wall-clock time, because that is what the plugin gives."""
    run_at: float = -math.inf
    pause: float = 0.0
    problem: str = ""
    run: _Run | None = None
    lock: threading.RLock = attrs.Factory(threading.RLock)


class Plugin(Credentials):
    """An exec plugin's credentials, cached until the server refuses them or they near expiry."""

    def __init__(self, tls: Tls, command: Command, folder: Path, server: str) -> None:
        super().__init__(tls, Token())
        program = str(folder / command.command) if os.sep in command.command else command.command
        self._arguments = [program, *(command.args or ())]
        self._command = command
        self._server = server
        self._cache: PerProcess[_Cache] = PerProcess(
            lambda parent: (
                attrs.evolve(parent, run=None, lock=threading.RLock()) if parent else _Cache()
            )
        )

    def get(self, timeout: float, give_up: Callable[[], bool]) -> Login:
        cache, deadline = self._cache.get(), time.monotonic() + timeout
        while True:
            with cache.lock:
                self._advance(cache)
                if cache.login and time.time() < cache.expires_at:
                    return cache.login
                if not cache.run:
                    raise AccessDenied(f"the exec plugin {self._arguments[0]!r} {cache.problem}")
                if is_closing := give_up():
                    cache.run = None  # dropping the run kills its process
            if is_closing or time.monotonic() > deadline:
                raise Unavailable(f"the exec plugin {self._arguments[0]!r} is still running")
            time.sleep(POLL)

    def judged(self, login: Login, *, accepted: bool) -> None:
        cache = self._cache.get()
        with cache.lock:
            if accepted:
                cache.pause = 0.0
            elif login is cache.login:
                cache.login = None
                _pause(cache, "gave credentials that the server refuses")

    def rest(self) -> None:
        cache = self._cache.get()
        with cache.lock:
            if cache.login and time.time() < cache.expires_at:
                cache.run = None

    def fingerprint(self) -> list[object]:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_IDENTIFYING))
        return [*super().fingerprint(), self._arguments, self._command.env, variables]

    def _advance(self, cache: _Cache) -> None:
        try:
            if not cache.run and time.time() >= cache.run_at:
                cache.run = _Run(self._arguments, self._environment())
            if cache.run and (status := cache.run.result()):
                self._take(cache, status)
                cache.run = None
        except (OSError, ValueError) as error:
            hint = self._command.install_hint if isinstance(error, OSError) else None
            cache.run = None
            _pause(cache, f"failed: {error}. {hint or 'Try it with kubectl.'}")
            cache.run_at += 1  # so that the threads that waited for this run share its outcome

    def _take(self, cache: _Cache, status: _Status) -> None:
        tls, expiry = self.tls, status.expiration_timestamp
        if status.client_certificate_data and status.client_key_data:
            certificate, key = status.client_certificate_data, status.client_key_data
            tls = attrs.evolve(tls, cert_file=certificate.encode(), key_file=key.encode())
        elif not status.token:
            raise ConfigError("it printed neither a token nor a certificate with its key")
        left = expiry.timestamp() - time.time() if expiry else math.inf
        if left <= 0:
            raise ConfigError("what it printed has expired")
        cache.login = Login(Token(status.token or "").read(), tls)
        cache.expires_at = time.time() + left
        # Run the plugin again shortly before the credentials expire. It may print the same ones
        # until then, so it is not run again during their last second.
        cache.run_at = cache.expires_at - min(MAX_RUN, left / 5) if left > 1 else cache.expires_at

    def _environment(self) -> dict[str, str]:
        command, spec = self._command, dict[str, object](interactive=False)
        if command.provide_cluster_info:
            pem = self.tls.ca_file or b""
            authority = base64.b64encode(pem if isinstance(pem, bytes) else Path(pem).read_bytes())
            spec["cluster"] = {
                "server": self._server,
                "certificate-authority-data": authority.decode(),
            }
        info = {"apiVersion": command.api_version, "kind": "ExecCredential", "spec": spec}
        own = {each.name: each.value for each in command.env or ()}
        return {**os.environ, **own, "KUBERNETES_EXEC_INFO": msgspec.json.encode(info).decode()}


def _pause(cache: _Cache, problem: str) -> None:
    cache.problem, cache.run_at = problem, time.time() + cache.pause
    cache.pause = min(MAX_PAUSE, 2 * cache.pause or 1.0)
