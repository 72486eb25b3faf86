"""`make chaos`. A seed repeats the schedule of faults, though not the servers' timing."""

import logging
import random
import sys

import click

from .campaign import Campaign
from .kubernetes import KubernetesCampaign

CAMPAIGNS = {"etcd": Campaign, "consul": Campaign, "kubernetes": KubernetesCampaign}


@click.command()
@click.option("--backend", "kinds", type=click.Choice(list(CAMPAIGNS)), multiple=True)
@click.option("--seed", type=int, help="Default: a random one, which is printed.")
@click.option("--faults", default=300, show_default=True, help="For each backend.")
def main(kinds, seed, faults):
    logging.disable(logging.WARNING)
    seed = random.randrange(10**6) if seed is None else seed
    for kind in kinds or CAMPAIGNS:
        click.echo(f"{kind}: {faults} faults with seed {seed}")
        campaign = CAMPAIGNS[kind](kind, seed)
        try:
            campaign.run(faults)
        except AssertionError as error:
            sys.exit(f"FAILED: {error}")
        samples = sum(judge.live_samples for judge in campaign.judges)
        changes = sum(judge.changes for judge in campaign.judges)
        click.echo(
            f"{kind}: passed {dict(campaign.faults)}, {samples} LIVE readings, {changes} changes,"
            f" {campaign.quiet_spells} quiet spells,"
            f" {campaign.contenders.acquisitions} acquisitions,"
            f" {campaign.contenders.excused} overlaps that a known fault of the server explains"
        )
        if fences := campaign.fences:
            click.echo(f"{kind}: {fences.writes} fenced writes, and {fences.refusals} refused")


main()
