"""Waiting on conditions, work in the background, and recording what listeners hear."""

from discovery._watch import Observer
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
    "errors_of",
    "eventually",
    "reaches",
    "repeating",
    "throughout",
]


def crash(client):
    """As if its process were killed."""
    Harness(client).crash()


def errors_of(watcher):
    """A list that gets each error that the watch meets from now on."""
    observer, errors = Observer(), []
    observer.failed = lambda error, snapshot: errors.append(error)
    watcher._watch.get().store.observe(observer)
    return errors
