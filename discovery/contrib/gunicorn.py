"""Hooks for gunicorn.conf.py: `install(globals(), register="web", check="/health")`."""

import logging
import os
from collections.abc import Callable, Mapping, MutableMapping
from datetime import timedelta
from typing import Any

from discovery import Check, ConfigError, Instance
from discovery.toolkit import open_clients, parse_seconds, parse_text, plain_fields

from ._binding import Wish, binds_of, is_loopback, listens_on
from ._master import Master, RegistrationConfig, validate
from ._worker import give_slate, report_to_master

__all__ = ["install"]

log = logging.getLogger("discovery")


def install(
    config: MutableMapping[str, Any],
    *,
    register: Instance | str | None = None,
    check: str | None = None,
    ports: Mapping[str, int] | None = None,
    drain: float = 2.0,
    url: str | list[str] | None = None,
    **options: object,
) -> None:
    """Add hooks to a gunicorn configuration that start watches, and can register the server.

    Call it at the end of gunicorn.conf.py, with `globals()` as `config`. Hooks that are defined
    above the call still run. Each worker then starts the app's watches as it boots.

    `register` is an `Instance`, or a service's name, in which case the address comes from `bind`.
    `ports` adds named ports to it. The instance is registered once a worker has booted, and for as
    long as `check`, the path or URL of a health page, passes. On a graceful stop the instance is
    withdrawn, and the server keeps serving for `drain` seconds. `url` and `options` are passed to
    `Client`. Call `install` again for each further registration.
    """
    if isinstance(check, str):
        check = parse_text("check", check) or None
    if register is None and (check or ports or url or options):
        raise ConfigError("check, ports, url and the client's options only apply with register=")
    _chain(config, "post_worker_init", _start_watches)
    if register is None:
        return
    if not isinstance(register, Instance | str):
        raise ConfigError(f"register must be a name or a discovery.Instance, not {register!r}")
    if not isinstance(check, str | None):
        raise ConfigError(
            "check must be a path or a URL, such as '/health', not a"
            f" {type(check).__name__}: it is run in another process, which cannot be given code"
        )
    named = Instance("ports", "host", 80, ports=ports or {}).ports
    wish = Wish(register, named, check)
    example = [("127.0.0.1", 80)]
    wish.instance(example)  # raise at once for mistakes that do not depend on the real binds
    if check is not None:
        Check.http(wish.check_url(example, tls=False) or "")
    given = {name: _as_json(name, value) for name, value in options.items()}
    seconds = parse_seconds("drain", drain)

    def wanted(server: Any) -> RegistrationConfig:
        binds = binds_of(server)
        instance, check_url = wish.instance(binds), wish.check_url(binds, tls=server.cfg.is_ssl)
        if doubtful := not listens_on(instance, binds):
            server.log.warning(
                "discovery: gunicorn is not bound to %s, so that is registered only while it"
                " accepts connections",
                instance.address,
            )
        elif isinstance(register, str) and is_loopback(instance.host):
            server.log.warning("discovery: no other host can reach %s", instance.address)
        return RegistrationConfig(plain_fields(instance), check_url, url, given, seconds, doubtful)

    def start(server: Any) -> None:
        try:
            validate(first := wanted(server))
        except ConfigError as error:  # gunicorn prints a RuntimeError without a traceback
            raise RuntimeError(f"discovery: {error}") from None
        _master_of(server).add(first)

    def reload(server: Any) -> None:
        try:
            _master_of(server).add(wanted(server))
        except ConfigError as error:  # raising would stop a server that works
            server.log.error("discovery: withdrawing, since the new settings are bad: %s", error)

    _chain(config, "when_ready", start)
    _chain(config, "on_reload", reload)
    _chain(config, "pre_exec", lambda server: _master_of(server).hand_over())
    _chain(config, "post_worker_init", report_to_master)
    previous = config.get("pre_fork", lambda server, worker: None)

    def pre_fork(server: Any, worker: Any) -> None:
        previous(server, worker)
        give_slate(worker)

    config["pre_fork"] = pre_fork


def _master_of(server: Any) -> Master:
    """Return the server's `Master`. It is kept on the server, as a HUP reruns the configuration."""
    if not hasattr(server, "discovery_master"):
        server.discovery_master = Master(server)
    master: Master = server.discovery_master
    return master


def _as_json(name: str, value: object) -> object:
    """Convert a client option to a JSON value, so that it can be sent to another process."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, list | tuple):
        return [_as_json(name, each) for each in value]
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
    """Start the watches of the loaded app, after gevent's patching. Raising would halt gunicorn."""
    try:
        for client in open_clients():
            for watcher in client.watchers.values():
                _ = watcher.status  # any use starts a watcher
    except Exception:
        log.exception("could not start the watches; each will start on its first use")
