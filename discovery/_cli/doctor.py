"""`discovery doctor`."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import attrs
import click

from discovery import AccessDenied, Client, DiscoveryError, Refused
from discovery.backend import (
    Backend,
    Capability,
    Connection,
    Inspection,
    Layout,
    Prefix,
    Service,
    Target,
)

from .._client import parts_of, parts_with
from .hints import nearest
from .options import json_option, url_option
from .output import Output

Finding = tuple[str, str, str]  # the check's name, its result, and the details
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--service", "services", multiple=True, help="Also check access to this service.")
@click.option("--prefix", "prefixes", multiple=True, help="Also check access to this key prefix.")
@url_option
@json_option
def doctor(
    services: tuple[str, ...], prefixes: tuple[str, ...], url: str | None, as_json: bool
) -> None:
    """Check each server in the registry's URL, and say what to fix. Exits with 1 on a failure."""
    client, output, passed = Client(url), Output(as_json), []
    targets: list[Target] = [*(Service(name.strip()) for name in services), *map(Prefix, prefixes)]
    homes = {target: parts_with(client, target) for target in targets}

    def check(part: Client) -> None:
        own = [target for target, parts in homes.items() if part in parts]
        passed.append(_check_endpoints(part.backend, own, output))

    output.for_each(client, parts_of(client), check)
    sys.exit(not all(passed))


def _check_endpoints(backend: Backend, targets: list[Target], output: Output) -> bool:
    has_sessions = Capability.SESSIONS in backend.capabilities
    registry: set[str] = set()
    failed = False
    for endpoint in backend.endpoints:
        findings: list[Finding] = []
        try:
            with contextlib.closing(backend.connect(endpoint)) as connection:
                connection.ping()
                secure = "with TLS" if endpoint.transport == "https" else "without TLS"
                detail = f"reached {secure}, and it has a quorum" if has_sessions else "it answers"
                findings.append(("connection", "ok", detail))
                if len(backend.endpoints) > 1:
                    findings += _same_registry(connection, backend.settings.timeout, registry)
                findings += _examine(backend, connection, targets)
        except DiscoveryError as error:
            findings.append(("connection", "failed", str(error)))
        for check, result, detail in findings:
            fields = {"endpoint": str(endpoint), "check": check, "result": result, "detail": detail}
            output.line(f"{endpoint}  {result:7}  {check}: {detail}", fields, _COLOURS[result])
            failed |= result == "failed"
    return not failed


def _same_registry(connection: Connection, timeout: float, first: set[str]) -> Iterator[Finding]:
    """Report an endpoint of another registry than `first`, which the first answer fills in."""
    if found := connection.registry_id(timeout):
        names = {found} if isinstance(found, str) else found
        if not first:
            first |= names
        elif first.isdisjoint(names):
            detail = f"it belongs to {min(names)}, but an earlier endpoint to {min(first)}"
            yield "registry", "failed", f"{detail}. List only one registry's endpoints."


def _examine(backend: Backend, connection: Connection, targets: list[Target]) -> Iterator[Finding]:
    def session() -> tuple[str, str]:
        connection.close_session(connection.open_session())
        return "ok", "can be opened"

    def version() -> tuple[str, str]:
        number, caveat = connection.version()
        return ("warning", f"{number}. {caveat}") if caveat else ("ok", number)

    if Capability.SESSIONS in backend.capabilities:
        yield _try("session", session, if_refused="warning")  # watching needs no session
    if type(connection).version is not Connection.version:
        yield _try("version", version, if_refused="warning")
    for target in targets:

        def read(target: Target = target) -> tuple[str, str]:
            entries = connection.read(target).entries
            records = (
                Inspection.of("", each) for each in entries if not isinstance(each.value, bytes)
            )
            bad = [each.reason for each in records if each.instance is None]
            text = f"{len(entries)} entries"
            if bad:
                text += f", {len(bad)} of them unusable: {bad[0]}"
            hint = ""
            if isinstance(target, Service) and len(bad) == len(entries):
                hint = _elsewhere(backend, connection, target)
            return "warning" if bad or hint else "ok", f"{text}.{hint}" if hint else text

        yield _try(str(target), read, if_refused="failed")


def _elsewhere(backend: Backend, connection: Connection, service: Service) -> str:
    """Return a hint for a service with no instances: another layout, or a similar name."""
    plain = attrs.evolve(backend.settings, options={}, decode=None)
    for style in Layout.STYLES if backend.service_layout() and "layout" in backend.options else ():
        layout = Layout(plain, style)
        with contextlib.suppress(AccessDenied, Refused):
            entries = connection.read(Prefix(layout.prefix(service))).entries
            found = layout.inspect((key, value) for key, value, _ in entries)
            if count := sum(each.instance is not None for each in found):
                return f" With layout={style}, it has {count} under {layout.prefix(service)!r}."
    with contextlib.suppress(DiscoveryError):
        return nearest(service.name, connection.service_names())
    return ""


def _try(check: str, run: Callable[[], tuple[str, str]], if_refused: str) -> Finding:
    try:
        return check, *run()
    except DiscoveryError as error:
        result = if_refused if isinstance(error, AccessDenied | Refused) else "failed"
        return check, result, str(error)
