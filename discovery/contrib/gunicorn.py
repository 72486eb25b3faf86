"""Hooks for gunicorn.conf.py: `install(globals(), register=Instance(...))`."""

import logging
import mmap
import os
from collections.abc import Callable, MutableMapping
from datetime import timedelta
from typing import Any

import attrs

from discovery import Check, ConfigError, Instance
from discovery.toolkit import open_clients, parse_seconds

from ._master import Master, RegistrationConfig, validate

__all__ = ["install"]

log = logging.getLogger("discovery")


def install(
    config: MutableMapping[str, Any],
    *,
    register: Instance | None = None,
    check: str | None = None,
    drain: float = 2.0,
    url: str | None = None,
    **options: object,
) -> None:
    """Add hooks to a configuration. Call it last: hooks that are defined above it still run.

    Each worker starts the app's watches as it boots. With `register`, the master also keeps that
    instance registered once a worker has booted, and while the URL `check` answers. On a stop it
    withdraws and serves on for `drain` seconds. `url` and `options` are those of `Client`.
    """
    if register is None and (check or url or options):
        raise ConfigError("check, url and the client's options only apply with register=")
    _chain(config, "post_worker_init", _start_watches)
    if register is None:
        return
    if not isinstance(register, Instance):
        raise ConfigError(f"register must be a discovery.Instance, not {register!r}")
    if check is not None:
        if not isinstance(check, str):
            raise ConfigError(
                "check must be a URL, such as 'http://127.0.0.1:8000/health', not a"
                f" {type(check).__name__}: it is run in another process, which cannot be given code"
            )
        Check.http(check)
    given = {name: _as_json(name, value) for name, value in options.items()}
    wanted = RegistrationConfig(
        attrs.asdict(register), check, url, given, parse_seconds("drain", drain)
    )

    def configure(server: Any) -> None:
        # A HUP runs the configuration again, so what must last is kept on the server.
        if not hasattr(server, "discovery_master"):
            server.discovery_master = Master(server)
        server.discovery_master.configure(wanted)

    _chain(config, "on_starting", lambda server: validate(wanted))
    _chain(config, "when_ready", configure)
    _chain(config, "on_reload", configure)
    _chain(config, "post_worker_init", _report_booted)
    previous = config.get("pre_fork", lambda server, worker: None)

    def pre_fork(server: Any, worker: Any) -> None:
        previous(server, worker)
        worker.discovery_booted = mmap.mmap(-1, 1)  # shared with the master

    config["pre_fork"] = pre_fork


def _as_json(name: str, value: object) -> object:
    """The options go to another process."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str | int | float | None):
        raise ConfigError(f"{name} must be text or a number here, not a {type(value).__name__}")
    return value


def _chain(config: MutableMapping[str, Any], name: str, ours: Callable[[Any], None]) -> None:
    previous = config.get(name, lambda subject: None)

    def hook(subject: Any) -> None:
        previous(subject)
        ours(subject)

    config[name] = hook


def _start_watches(worker: Any) -> None:
    """Runs after the app is loaded and gevent has patched. An error would halt the whole server."""
    try:
        for client in open_clients():
            for watcher in client.watchers.values():
                _ = watcher.status  # any use starts a watcher
    except Exception:
        log.exception("could not start the watches; each will start on its first use")


def _report_booted(worker: Any) -> None:
    """Tell the master at the worker's first heartbeat.

    Now would be too early: an ASGI worker has yet to run the app's start-up, which may fail.
    """
    notify = worker.notify

    def report_and_notify() -> None:
        worker.discovery_booted[0] = 1
        notify()

    worker.notify = report_and_notify
