"""Waiting on conditions, work in the background, and recording what listeners hear."""

from discovery.testing._waiting import (
    PATIENCE,
    TTL,
    Recorder,
    becomes,
    eventually,
    reaches,
    repeating,
    throughout,
)
from discovery.toolkit import Harness

__all__ = [
    "PATIENCE",
    "TTL",
    "Recorder",
    "becomes",
    "crash",
    "eventually",
    "reaches",
    "repeating",
    "throughout",
]


def crash(client):
    """As if its process were killed."""
    Harness(client).crash()
