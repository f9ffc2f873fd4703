"""Finds the trace files in a folder and its subfolders, and chooses among copies of the same file."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deep_ep.tools.formatting import printable
from deep_ep.tracing.format import Header, TraceError, read_contents, read_header

_PACKED = re.compile(r"\.(tar|tar\.gz|tgz|zip|7z|bz2|xz|zst)$", re.IGNORECASE)
_UNPACK = "is an archive, or is compressed with something other than gzip; unpack it"
# What macOS and Windows add to folders and archives.
_CLUTTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier")


class TraceFile(NamedTuple):
    path: Path
    name: str  # The path within the folder, fit for printing.
    header: Header


def _walk(folder: Path, warnings: list[str]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        warnings.append(f"left out {printable(error.filename)}: {error.strerror}")

    visited = set()  # Links can lead to the same folder twice, or in a circle.
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        paths = (Path(parent, name) for name in sorted(names) if not _CLUTTER.fullmatch(name))
        yield from filter(os.path.isfile, paths)


def _completeness(file: TraceFile) -> tuple[int, ...]:
    """Orders copies of one file. Size cannot: a copy may be compressed, and the last records change in place."""
    calls, closed, stalled_seconds, flaws, _ = read_contents(file.path)
    latest = max(calls["start_ns"].max(initial=0), calls["end_ns"].max(initial=0))
    return len(calls), latest, closed, stalled_seconds, -len(flaws)


def find_traces(folder: Path, warnings: list[str]) -> list[TraceFile]:
    """Returns the most complete copy of each trace, in the order of their buffers. It warns of every other file."""
    if not folder.is_dir():
        what = (
            "does not exist" if not folder.exists() else _UNPACK if _PACKED.search(folder.name) else "is not a folder"
        )
        raise TraceError(f"{printable(folder)} {what}; give the folder that DEEP_EP_TRACE named")

    copies: dict[Header, list[TraceFile]] = collections.defaultdict(list)
    for path in _walk(folder, warnings):
        name = printable(path.relative_to(folder))
        try:
            if _PACKED.search(path.name):
                raise TraceError(f"it {_UNPACK} if its traces are not here already")
            header = read_header(path)
            copies[header].append(TraceFile(path, name, header))
        except (TraceError, OSError) as error:
            warnings.append(f"left out {name}: {error}")
    if not copies:
        advice = warnings[:3] or ["run the job with DEEP_EP_TRACE set to it"]
        raise TraceError("; ".join([f"{printable(folder)} has no traces", *advice]))

    traces = []
    for files in copies.values():
        best = max(files, key=_completeness) if len(files) > 1 else files[0]
        warnings += [f"left out {file.name}: it is a copy of {best.name}" for file in files if file is not best]
        traces.append(best)
    return sorted(traces, key=lambda file: (file.header.buffer, file.header.part, file.header.rank))
