"""`discovery doctor`."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from discovery import AccessDenied, Client, DiscoveryError, Refused
from discovery.backend import Capability, Connection, Malformed, Prefix, Service, Target

from .options import json_option, url_option
from .output import Output
from .registry import nearest

Finding = tuple[str, str, str]  # the check, its result, and what there is to say
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--service", "services", multiple=True, help="Check the right to watch it.")
@click.option("--prefix", "prefixes", multiple=True, help="Check the right to watch it.")
@url_option
@json_option
def doctor(
    services: tuple[str, ...], prefixes: tuple[str, ...], url: str | None, as_json: bool
) -> None:
    """Check each endpoint, and say what to fix. Exits with 1 if a check fails."""
    backend, output, failed = Client(url).backend, Output(as_json), False
    targets: list[Target] = [*(Service(name.strip()) for name in services), *map(Prefix, prefixes)]
    for target in targets:
        backend.check(target)
    has_sessions = Capability.SESSIONS in backend.capabilities
    registries: list[str] = []
    for endpoint in backend.endpoints:
        findings: list[Finding] = []
        try:
            with contextlib.closing(backend.connect(endpoint)) as connection:
                connection.ping()
                secure = "with TLS" if endpoint.transport == "https" else "without TLS"
                detail = f"reached {secure}, and it has a quorum" if has_sessions else "it answers"
                findings.append(("connection", "ok", detail))
                if len(backend.endpoints) > 1:
                    findings += _same_registry(connection, backend.settings.timeout, registries)
                findings += _examine(connection, targets, has_sessions)
        except DiscoveryError as error:
            findings.append(("connection", "failed", str(error)))
        for check, result, detail in findings:
            fields = {"endpoint": str(endpoint), "check": check, "result": result, "detail": detail}
            output.line(f"{endpoint}  {result:7}  {check}: {detail}", fields, _COLOURS[result])
            failed |= result == "failed"
    sys.exit(failed)


def _same_registry(connection: Connection, timeout: float, seen: list[str]) -> Iterator[Finding]:
    if found := connection.registry_id(timeout):
        seen.append(found)
        if found != seen[0]:
            detail = f"it belongs to {found}, but an earlier endpoint to {seen[0]}: name only one's"
            yield "registry", "failed", detail


def _examine(
    connection: Connection, targets: list[Target], has_sessions: bool
) -> Iterator[Finding]:
    def session() -> tuple[str, str]:
        connection.close_session(connection.open_session())
        return "ok", "can be opened"

    def version() -> tuple[str, str]:
        number, caveat = connection.version()
        return ("warning", f"{number}. {caveat}") if caveat else ("ok", number)

    if has_sessions:
        yield _try("session", session, if_refused="warning")  # watching works without one
    if type(connection).version is not Connection.version:
        yield _try("version", version, if_refused="warning")
    for target in targets:

        def read(target: Target = target) -> tuple[str, str]:
            values = [entry.value for entry in connection.read(target).entries]
            if bad := [value.reason for value in values if isinstance(value, Malformed)]:
                return "warning", f"{len(values)} entries, {len(bad)} of them unusable: {bad[0]}"
            if not values and isinstance(target, Service):
                with contextlib.suppress(DiscoveryError):
                    if hint := nearest(target.name, connection.service_names()):
                        return "warning", f"0 entries.{hint}"
            return "ok", f"{len(values)} entries"

        yield _try(str(target), read, if_refused="failed")


def _try(check: str, run: Callable[[], tuple[str, str]], if_refused: str) -> Finding:
    try:
        return check, *run()
    except DiscoveryError as error:
        return (
            check,
            if_refused if isinstance(error, AccessDenied | Refused) else "failed",
            str(error),
        )
