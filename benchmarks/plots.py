"""The main measures against size, as pictures."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .peers import CONTENDERS
from .results import Results

PLOTS = {  # a file's name: what is along the x axis, and the measures
    "speed": ("instances", ["delay p50, ms", "first sync, ms", "resume, ms"]),
    "watchers": ("watchers", ["delay to the last watcher, ms", "server CPU per change, ms"]),
}
COLOURS = {"etcd": "tab:blue", "consul": "tab:red", "memory": "tab:green"}
STYLES = ["o-", "s--", "^:", "x-."]


def plot(results: Results, folder: Path) -> None:
    measured = {series.measure for series in results.samples}
    for name, (along, wanted) in PLOTS.items():
        if measures := [measure for measure in wanted if measure in measured]:
            figure = Figure((3.6 * len(measures) + 2, 3.6), layout="constrained")
            for number, measure in enumerate(measures, 1):
                axes = figure.add_subplot(1, len(measures), number)
                axes.set(title=measure, xlabel=along, xscale="log", yscale="log")
                axes.grid(alpha=0.3)
                _lines(axes, results, measure)
            figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
            figure.savefig(folder / f"{name}.png", dpi=90)


def _lines(axes: Axes, results: Results, measure: str) -> None:
    for backend, contenders in CONTENDERS.items():
        for contender, style in zip(contenders, STYLES, strict=False):
            points = sorted(
                (series.case, values)
                for series in results.samples
                if series[:3] == (measure, backend, contender.name)
                and (values := results.finished(series))
            )
            if points:
                xs, colour = [x for x, _ in points], COLOURS[backend]
                medians = [statistics.median(values) for _, values in points]
                axes.plot(xs, medians, style, color=colour, label=f"{backend}: {contender.name}")
                lows, highs = [min(v) for _, v in points], [max(v) for _, v in points]
                axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
