"""The results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from .results import Results, Series
from .targets import TARGETS


def report(results: Results) -> str:
    about = ", ".join(f"{name}: {value}" for name, value in results.about.items())
    parts = [about, "Each cell is the median of the rounds, with their range."]
    if targets := _targets(results):
        parts += ["### Targets", _table(["What", "At most", "Measured", ""], targets)]
    for measure in dict.fromkeys(series.measure for series in results.samples):
        parts += [f"### {measure}", _measure(results, measure)]
    return "\n\n".join(parts) + "\n"


def _targets(results: Results) -> list[list[str]]:
    rows = []
    for target in TARGETS:
        if values := target.values(results):
            finished = [value for value in values if value is not None]
            met = finished == values and statistics.median(finished) <= target.limit
            verdict = "met" if met else "**missed**"
            rows.append([target.what, f"{target.limit:g}", _cell(values), verdict])
    return rows


def _measure(results: Results, measure: str) -> str:
    found = [series for series in results.samples if series.measure == measure]
    cases = sorted({series.case for series in found}, key=lambda case: (str(type(case)), case))
    lanes = sorted({(series.backend, series.contender) for series in found}, key=_ours_first)
    cells = [
        [_cell(results.samples.get(Series(measure, *lane, case), ())) for case in cases]
        for lane in lanes
    ]
    names = [contender if kind == "any" else f"{kind}: {contender}" for kind, contender in lanes]
    heads = [case if isinstance(case, str) else f"{case:,}" for case in cases]
    if len(cases) > 4:  # too wide the other way round
        names, heads, cells = heads, names, [list(row) for row in zip(*cells, strict=True)]
    return _table(["", *heads], ([name, *row] for name, row in zip(names, cells, strict=True)))


def _ours_first(lane: tuple[str, str]) -> tuple[object, ...]:
    backend, contender = lane
    return backend != "etcd", backend, not contender.startswith("discovery"), contender


def _cell(samples: Sequence[float | None]) -> str:
    values = [value for value in samples if value is not None]
    if not values:
        return "**never**" if samples else ""
    text = _number(statistics.median(values))
    if len(values) > 1:
        text += f" ({_number(min(values))} to {_number(max(values))})"
    failed = len(samples) - len(values)
    return f"{text}, **never** in {failed} of {len(samples)}" if failed else text


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
