"""The results as a picture, with a panel for each table. matplotlib is imported only when one is asked for."""

from __future__ import annotations

import importlib.util
import os
import textwrap
from pathlib import Path
from typing import Any

from deep_ep.tools.bench.ranks import BenchError
from deep_ep.tools.bench.results import Results, Table
from deep_ep.tools.bench.text import describe
from deep_ep.tools.formatting import duration, printable

_FORMATS = (".png", ".svg")
# _MARK goes into a plot's metadata, to tell it from other files. Both formats put their metadata first.
_MARK, _MARK_WITHIN = "Drawn by deep-ep bench", 4096
_OURS, _BASELINE = "#1f6fb4", "#b8bec6"


def check_target(path: Path) -> None:
    """Raises before the benchmark if the plot could not be written after it. Only an earlier plot may be replaced."""
    name = printable(path)
    if path.suffix.lower() not in _FORMATS:
        raise BenchError(f"--plot is {name}; it must end in {' or '.join(_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BenchError(f"--plot is {name}, but {printable(path.parent)} is not a folder that can be written to")
    if path.exists() and not (path.is_file() and _is_ours(path)):
        raise BenchError(f"{name} exists, and is not such a plot; choose another name")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return (start := file.read(_MARK_WITHIN)) == b"" or _MARK.encode() in start


def _bars(axes: Any, table: Table, baseline: str) -> None:
    figures, places = table.figures, range(len(table.figures))
    for shift, times, colour, label in (
        (-0.2, [f.us for f in figures], _OURS, "deep-ep"),
        (0.2, [f.baseline_us for f in figures], _BASELINE, baseline),
    ):
        bars = axes.barh([place + shift for place in places], times, 0.38, color=colour, label=label)
        axes.bar_label(bars, list(map(duration, times)), padding=3, fontsize=8)
    axes.plot([f.floor_us for f in figures], places, "k|", markersize=14, label="copy limit")
    axes.set(yticks=places, yticklabels=[f.operation for f in figures], xmargin=0.15, xlabel="microseconds")
    axes.invert_yaxis()


def _sweep(axes: Any, table: Table) -> None:
    """Plots time against SMs. The baseline is left out: it has no SM count, and would often flatten the curves."""
    for operation, figures in table.by_operation().items():
        counts = [f.sms for f in figures]
        (line,) = axes.plot(counts, [f.us for f in figures], "o-", markersize=4, label=operation)
        axes.axhline(figures[0].floor_us, color=line.get_color(), linestyle=":", linewidth=1)
    axes.plot([], [], "k:", linewidth=1, label="copy limit")
    axes.axvline(table.recommended_sms, color=_BASELINE, zorder=0, label=f"recommended: {table.recommended_sms}")
    axes.set(xscale="log", xlabel="SMs per rank", ylabel="microseconds", ylim=(0, None))
    axes.set_xticks(counts, list(map(str, counts)))
    axes.minorticks_off()


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(9, 0.8 + 2.4 * len(results.tables)), dpi=120, layout="constrained")
    picture.suptitle(results.title, fontweight="bold", fontsize=11, parse_math=False)
    for axes, table in zip(picture.subplots(len(results.tables), squeeze=False)[:, 0], results.tables, strict=True):
        if table.recommended_sms is None:
            _bars(axes, table, f"all-to-all ({results.baseline_backend})")
        else:
            _sweep(axes, table)
        axes.set_title(f"{table.title}: {describe(table.shape)}", loc="left", fontsize=9)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8, labelspacing=1.2)
        axes.spines[["top", "right"]].set_visible(False)
    if results.notes:  # The notes are repeated here, because a picture is often passed on without the text.
        picture.supxlabel("\n".join(textwrap.fill(note, 140) for note in results.notes), fontsize=8)
    try:
        picture.savefig(path, metadata={"Description": _MARK})
    except OSError as error:
        raise OSError(f"cannot write {printable(path)}: {error.strerror}") from None
