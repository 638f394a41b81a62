"""Plots of volumes and of experiments, as PNG files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fusion_engine.io.atomic import write_atomically

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # ids are arbitrary text, and may contain $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
}
_MAX_COLUMNS = 4  # keeps a figure readable at page width
_MAX_LEGEND_ENTRIES = 10  # the length of Matplotlib's colour cycle; with more curves, a legend is ambiguous

type Series = Mapping[str, Sequence[float]]


def plot_volume_curves(path: Path, subjects: Mapping[str, Series], quantity: str) -> None:
    """Plot one panel per subject, with each structure's `quantity` over the frames."""
    with _create_panels(path, len(subjects), width=4.2) as panels:
        for axes, (subject, curves) in zip(panels, subjects.items()):
            for name, volumes in curves.items():
                axes.plot(range(1, len(volumes) + 1), volumes, marker=".", label=name)
            axes.set(title=subject, xlabel="Frame", ylabel=quantity, ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            if len(curves) <= _MAX_LEGEND_ENTRIES:
                axes.legend(fontsize="small")


def plot_boxes(path: Path, groups: Mapping[str, Series], measure: str) -> None:
    """Plot one panel per group, with a box per series. A triangle marks the mean."""
    box_count = max(map(len, groups.values()))
    with _create_panels(path, len(groups), width=max(3.2, 0.5 * box_count + 1)) as panels:
        for axes, (title, series) in zip(panels, groups.items()):
            finite = [np.compress(np.isfinite(values), values) for values in series.values()]
            axes.boxplot(finite, showmeans=True)
            axes.set_xticks(range(1, len(series) + 1), list(series), rotation=40, ha="right")
            axes.set(title=title, ylabel=measure)
            axes.grid(axis="y", alpha=0.3)


def plot_sweep(path: Path, name: str, ticks: Sequence[str], curves: Series, title: str) -> None:
    """Plot mean Dice against the values of the setting `name`, with a curve per value of a second setting."""
    with _create_panels(path, 1, width=max(6.5, 0.6 * len(ticks)), height=4.2) as (axes,):
        for label, scores in curves.items():
            axes.plot(scores, marker="o", label=label)
        axes.set_xticks(range(len(ticks)), ticks, rotation=40, ha="right")
        axes.set(title=title, xlabel=name, ylabel="Mean Dice")
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))


@contextmanager
def _create_panels(path: Path, count: int, width: float, height: float = 3.4) -> Iterator[list[Any]]:
    """Yield `count` axes of `width` × `height` inches, then save the figure to `path`."""
    columns = min(count, _MAX_COLUMNS)
    rows = -(-count // columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width * columns, height * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=110)
