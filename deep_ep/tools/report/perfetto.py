"""A Chrome trace, for ui.perfetto.dev: a process for each run, and a track for each rank."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from deep_ep.tools.report.findings import Findings
from deep_ep.tools.report.runs import Run
from deep_ep.tools.report.text import title
from deep_ep.tools.report.timeline import Timeline

OPENING = '{"otherData": {"generator": "deep-ep report"},\n'
MAX_RECORDS = 50_000  # The most records to export from all ranks of a run together. Viewers cannot handle many more.


def calls_shown(run: Run) -> int:
    """Returns how many of the run's latest calls are exported."""
    return min(run.calls.shape[1], max(MAX_RECORDS // len(run.members), 1))


def _events(number: int, run: Run, findings: Findings) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": title(findings)}}
    for member in run.members:
        name = f"rank {member.rank} ({member.host})"
        yield {"ph": "M", "name": "thread_name", "pid": number, "tid": member.rank + 1, "args": {"name": name}}
    if not run.calls.size:
        return
    timeline = Timeline(run)
    intervals = list(timeline.intervals(timeline.order[-calls_shown(run) :]))
    origin = min((each.start_us for each in intervals), default=0)
    for each in intervals:
        yield {
            "ph": "X",
            "name": f"{each.call}: waiting" if each.waiting else each.call,
            "pid": number,
            "tid": each.rank + 1,
            "ts": round(each.start_us - origin, 3),
            "dur": max(round(each.end_us - each.start_us - 0.002, 3), 0),  # Rounding must not make neighbours overlap.
            "args": {"sequence": each.sequence, "layer": each.layer or None, "waited_for": each.waited_for},
        }


def as_perfetto(runs: Sequence[Run], findings: Sequence[Findings]) -> str:
    pairs = enumerate(zip(runs, findings, strict=True), 1)
    events = [event for number, pair in pairs for event in _events(number, *pair)]
    return f'{OPENING}"traceEvents": {json.dumps(events)}}}\n'
