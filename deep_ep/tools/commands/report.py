"""`deep-ep report`: which rank a traced job waits for, and why."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from deep_ep.tools.commands import values
from deep_ep.tools.console import say, show
from deep_ep.tools.formatting import printable
from deep_ep.tools.report import page, perfetto, text
from deep_ep.tools.report.findings import examine
from deep_ep.tools.report.runs import read_runs
from deep_ep.tracing.format import TraceError

JSON_VERSION = 1
_QUICK_BYTES = 20 << 20  # Traces up to this size are read without showing progress.
_MOST_WARNINGS = 10


def _show_progress(done: int, total: int) -> None:
    if total > _QUICK_BYTES:
        end = "\n" if done >= total else ""
        print(f"\rdeep-ep: read {done / 1e6:.0f} of {total / 1e6:.0f} MB", end=end, file=sys.stderr, flush=True)


def _check_target(path: Path | None, opening: str) -> None:
    """Refuses to replace a file unless it is an earlier report of the same kind, which begins with `opening`."""
    if path is not None and path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(opening)) != opening.encode():
                raise TraceError(f"{printable(path)} exists, and is not such a report; choose another name")


def _write(path: Path, report: str) -> None:
    try:
        path.write_text(report, encoding="utf-8")
    except OSError as error:
        raise TraceError(f"cannot write {printable(path)}: {error.strerror}") from None


def _report(options: argparse.Namespace) -> None:
    if options.html and options.perfetto and options.html.resolve() == options.perfetto.resolve():
        raise TraceError(f"--html and --perfetto both name {printable(options.html)}")
    _check_target(options.html, page.OPENING)
    _check_target(options.perfetto, perfetto.OPENING)
    runs, warnings = read_runs(options.folder, _show_progress)
    findings = list(map(examine, runs))
    # For people, the runs with a hang come first, the latest at the top. In the JSON all runs are oldest first.
    shown = sorted(range(len(runs)), key=lambda index: -index - 1 if findings[index].hang else index)
    shown_runs, shown_findings = [runs[index] for index in shown], [findings[index] for index in shown]

    notes = [f"warning: {warning}" for warning in warnings[:_MOST_WARNINGS]]
    if len(warnings) > _MOST_WARNINGS:
        notes.append(f"warning: and {len(warnings) - _MOST_WARNINGS} more, which --json lists")
    if options.html:
        _write(options.html, page.as_page(shown_runs, shown_findings, notes))
        notes.append(f"wrote {printable(options.html)}")
    if options.perfetto:
        _write(options.perfetto, perfetto.as_perfetto(runs, findings))
        cut = [perfetto.calls_shown(run) for run in runs if perfetto.calls_shown(run) < run.calls.shape[1]]
        notes.append(f"wrote {printable(options.perfetto)}" + "".join(f", with the last {n} calls" for n in cut[:1]))
    for note in notes:
        say(note)

    if options.json:
        show(json.dumps({"version": JSON_VERSION, "warnings": warnings, "runs": [*map(dataclasses.asdict, findings)]}))
    else:
        show("\n\n\n".join(map(text.as_text, shown_findings)))


def run(options: argparse.Namespace) -> int:
    try:
        _report(options)
    except (TraceError, OSError) as error:
        say(error)
        return 2
    return 0


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="say from a job's traces which rank it waits for, and why",
        description="Reads the traces that DEEP_EP_TRACE=FOLDER leaves, also while the job runs or hangs. For each "
        "operation it gives the latency, its split into transfer and waiting, the rank waited for, imbalance and any "
        "period; and after a hang each rank's last call.",
    )
    parser.add_argument("folder", type=values.path, help="with the files of all ranks")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    for flag, default, what in (
        ("--html", "report.html", "a page with charts"),
        ("--perfetto", "trace.json", "a Chrome trace"),
    ):
        parser.add_argument(
            flag,
            type=values.path,
            nargs="?",
            const=Path(default),
            metavar="FILE",
            help=f"also write {what} (default: {default})",
        )
    parser.set_defaults(command=run)
