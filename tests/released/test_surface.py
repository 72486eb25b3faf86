"""Every name, signature, flag and metric of the releases is still there."""

import json

import pytest

from discovery import Instance
from discovery.contrib.prometheus import DiscoveryCollector

from .samples import DATA
from .surface import describe

RELEASED = json.loads((DATA / "surface.json").read_text())
RELEASED |= json.loads((DATA / "0.2.0" / "surface.json").read_text())
for parameter in RELEASED["discovery.backend.Settings()"]["parameters"]:
    if parameter[0] == "max_record_bytes":  # raised on purpose, as the changelog says
        parameter[2] = str(2**20)
for name, shape in RELEASED.items():
    if name.endswith(" --url") and " demo " not in name:  # so is this: it names several registries
        shape["multiple"] = True


def accepts_the_same_calls(released, current):
    """A parameter may be added if it has a default and shifts no other, and may gain a default."""

    def positional(parameters):
        return [name for name, kind, *_ in parameters if "POSITIONAL" in kind]

    before, after = ({name: rest for name, *rest in each} for each in (released, current))
    return (
        positional(current)[: len(positional(released))] == positional(released)
        and all(after.get(name, [])[: len(rest)] == rest for name, rest in before.items())
        and all(len(after[n]) == 2 or "VAR" in after[n][0] for n in after.keys() - before.keys())
    )


def is_compatible(aspect, released, current):
    if aspect == "parameters":
        return current is not None and accepts_the_same_calls(released, current)
    if aspect in ("bases", "choices"):
        return set(released) <= set(current)
    if aspect == "abstract":
        return set(current) <= set(released)
    return current == released


def test_no_name_or_flag_is_gone():
    assert RELEASED.keys() - describe().keys() == set()


def test_each_is_used_in_the_same_way():
    current = describe()
    assert [
        (name, aspect, released, current[name].get(aspect))
        for name, shape in RELEASED.items()
        for aspect, released in shape.items()
        if not is_compatible(aspect, released, current[name].get(aspect))
    ] == []


A, B = ["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("current", "compatible"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "None"]], True),
        ([[*A, "None"], B], True),
        ([A, B, ["c", "KEYWORD_ONLY"]], False),
        ([A, ["c", "POSITIONAL_OR_KEYWORD", "None"], B], False),
        ([A, ["b", "KEYWORD_ONLY", "1"]], False),
        ([A, [*B[:2], "2"]], False),
        ([A], False),
    ],
)
def test_the_comparison_of_signatures_can_fail(current, compatible):
    assert accepts_the_same_calls([A, B], current) is compatible


def test_the_metrics_keep_their_names_types_and_labels(discovery_registry):
    client = discovery_registry.client()
    client.register(Instance("released", "a", 80)).wait_ready()
    watchers = client.watch_service("released"), client.watch_prefix("released/")
    for watcher in (*watchers, client.watch_members()):
        watcher.wait_ready()
    series = set()
    for metric in DiscoveryCollector(client).collect():
        for sample in metric.samples:
            assert sample.labels.pop("pid")
            labels = (f"{name}={value}" for name, value in sorted(sample.labels.items()))
            series.add(" ".join([metric.type, sample.name, *labels]))
    assert set((DATA / "metrics.txt").read_text().splitlines()) <= series
