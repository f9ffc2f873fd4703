"""The results as tables for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

from deep_ep.tools.bench.batch import BatchShape
from deep_ep.tools.bench.callers import CallKind
from deep_ep.tools.bench.results import NEAR_ENOUGH, Figure, Results, Table, recommend
from deep_ep.tools.formatting import counted, duration

_WIDTH = 100


def describe(shape: BatchShape) -> str:
    tokens = f"{counted(shape.tokens, 'token')} per rank"
    return f"{tokens}, hidden {shape.hidden}, top-{shape.topk} of {shape.experts} experts, {shape.routing}"


def _host_time(table: Table, figure: Figure) -> str:
    """A dispatch that waits for its counts also waits for the GPU, so its time does not show what the host spends."""
    waits = table.mode == "normal" and CallKind(figure.operation) in (CallKind.DISPATCH, CallKind.FP8_DISPATCH)
    return "-" if waits else duration(figure.host_us)


def _table(table: Table, on_gpu: bool) -> str:
    enough = {operation: recommend(figures) for operation, figures in table.by_operation().items()}
    columns: dict[str, Callable[[Figure], str]] = {
        "SMs": lambda f: f"{'*' * (f.sms == enough[f.operation])}{f.sms}",
        "time": lambda f: duration(f.us),
        "host": lambda f: _host_time(table, f),
        "GB/s": lambda f: f"{f.gb_per_s:.0f}" if f.gb_per_s >= 100 else f"{f.gb_per_s:.3g}",
        "of limit": lambda f: f"{f.share_of_copy_limit:.0%}",
        "baseline": lambda f: duration(f.baseline_us),
        "speed-up": lambda f: f"{f.baseline_us / f.us:.2f}",
    }
    if table.figures[0].sms is None:
        del columns["SMs"]
    if not on_gpu:  # The host does all the work, so the two times are the same.
        del columns["host"]
    rows = [("", list(columns)), *((f.operation, [cell(f) for cell in columns.values()]) for f in table.figures)]
    lines = [f"  {name:16}" + "".join(f"{cell:>10}" for cell in cells) for name, cells in rows]
    if table.recommended_sms is not None:
        lines.append(
            f"  Recommended: {table.recommended_sms} SMs, the fewest within {NEAR_ENOUGH:.0%} of the best total. "
            "A star marks the same for each call."
        )
    return "\n".join([f"{table.title}: {describe(table.shape)}", *lines])


def as_text(results: Results) -> str:
    about = (
        f"Every result was checked before it was timed. The limit is a plain copy, which reads and writes "
        f"{results.copy_gb_per_s:.0f} GB/s here. The baseline is a permute and all_to_all_single on "
        f"{results.baseline_backend}."
    )
    tables = [_table(table, results.device != "CPU") for table in results.tables]
    return "\n\n".join([results.title, *tables, *(textwrap.fill(note, _WIDTH) for note in (about, *results.notes))])
