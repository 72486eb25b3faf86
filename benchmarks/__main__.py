"""The command behind `make bench`."""

import logging
import signal
from pathlib import Path

import click

from discovery import DiscoveryError
from discovery._config.url import parse_url

from . import (
    bulk,
    calls,
    faults,
    idle,
    keys,
    kubernetes,
    load,
    locks,
    memory,
    recovery,
    registries,
    routing,
    sharing,
    speed,
    stalls,
    stress,
    union,
    unwell,
)
from .bench import FULL, QUICK, Bench
from .checkpoint import Checkpoint
from .report import report

KINDS = [*registries.KINDS, "kubernetes"]
SECTIONS = {
    "speed": speed.run,
    "tls": speed.over_tls,
    "recovery": recovery.run,
    "watchers": load.fan_out,
    "idle": idle.run,
    "proofs": load.proofs,
    "stalls": stalls.run,
    "memory": memory.run,
    "routing": routing.run,
    "calls": calls.run,
    "unwell": unwell.run,
    "locks": locks.run,
    "keys": keys.run,
    "kubernetes": kubernetes.run,
    "union": union.run,
    "sharing": sharing.run,
    "faults": faults.run,
    "stress": stress.run,
    "bulk": bulk.run,
}
SLOW = ("unwell", "sharing", "faults", "stress", "bulk")


@click.command()
@click.option("--quick", is_flag=True, help="One round at small sizes, without the slow sections.")
@click.option(
    "--url",
    multiple=True,
    help="Use your own registry, under a scratch name that is removed afterwards. It gets up to"
    " 45,000 instances and 200 watchers, but no fault. Give one for etcd, for Consul, or for each.",
)
@click.option("--backend", multiple=True, type=click.Choice(KINDS), help="Default: all.")
@click.option("--only", multiple=True, type=click.Choice(list(SECTIONS)), help="Default: all.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/bench",
    show_default=True,
    help="The folder for results.json, results.md and the plots.",
)
@click.option("--resume", is_flag=True, help="Keep what the last run finished.")
def main(
    quick: bool, url: list[str], backend: list[str], only: list[str], out: Path, resume: bool
) -> None:
    """Measure this library beside the bare clients."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up after either
    logging.getLogger("discovery").addHandler(logging.NullHandler())  # faults are on purpose
    out.mkdir(parents=True, exist_ok=True)
    try:
        urls = {parse_url(each).backend: each for each in url}
        if len(urls) < len(url) or not urls.keys() <= {"etcd", "consul"}:
            raise click.UsageError("--url takes one etcd:// URL, one consul:// URL, or one of each")
        checkpoint = Checkpoint(out / "checkpoint.json", (quick, url, backend))
        if resume:
            checkpoint.restore()
        bench = Bench(QUICK if quick else FULL, list(backend or urls or KINDS), urls, checkpoint)
        sections = only or [name for name in SECTIONS if not (quick and name in SLOW)]
        try:
            for name in checkpoint.remaining(sections):
                SECTIONS[name](bench)
        finally:
            _write(bench, out)  # also what there is of a run that was cut short
    except DiscoveryError as error:
        raise click.ClickException(str(error)) from None


def _write(bench: Bench, out: Path) -> None:
    if bench.results.samples:
        from .plots import plot  # matplotlib takes a second to load

        bench.results.save(out / "results.json")
        (out / "results.md").write_text(tables := report(bench.results), encoding="utf-8")
        plot(bench.results, out)
        click.echo(tables)
        bench.say(f"written to {out}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
