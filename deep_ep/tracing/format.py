"""A trace file: one line of JSON, and then records of a fixed size. A file that is cut short loses only its end."""

from __future__ import annotations

import dataclasses
import gzip
import io
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deep_ep._common.signature import Operation
from deep_ep.tracing.ring import Array, record_type

# In version 1, `operation` also has the two bytes of `layer`. They are 0 in its calls, so one reader serves both.
VERSION = 2
MAX_LABEL = 200

# Records with these operations are not calls.
LOADS = 0xFFFC  # A layer has planned `tokens` copies. `peers` has the rows that each rank would have without them.
LOST = 0xFFFD  # The ring overflowed: `tokens` calls are missing here.
STALLED = 0xFFFE  # A call is under way, and nothing has happened for `tokens` seconds.
CLOSED = 0xFFFF

_MAGIC = b'{"format": "deep-ep trace", '
_MAX_HEADER_BYTES = 1 << 16
_MAX_RANKS = 1 << 15
_PIECE_BYTES = 1 << 20
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


class TraceError(ValueError):
    """A file or a folder that cannot be reported on."""


@dataclasses.dataclass(frozen=True)
class Header:
    """The first line of a trace file. Its field names are the keys of that line's JSON."""

    # These fields are equal on all of a buffer's ranks.
    group: str  # An id that differs between runs, and between the groups of a run.
    buffer: int
    part: int  # How many times the buffer has been traced before this file.
    ranks: int
    backend: str
    # These fields belong to the rank that wrote the file.
    rank: int
    job_rank: int  # The rank's number in the default process group.
    host: str
    label: str
    created: str  # When the file was created, by the host's clock, in UTC.

    def encode(self) -> bytes:
        return _MAGIC + json.dumps({"version": VERSION, **vars(self)}).encode()[1:] + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Header:
        if not _MAGIC.startswith(line[: len(_MAGIC)]):
            raise TraceError("it is not a deep-ep trace")
        try:
            fields = json.loads(line)
        except ValueError:
            raise TraceError("it is cut short or damaged in its first line") from None
        if (version := fields.get("version")) not in range(1, VERSION + 1):
            raise TraceError(f"it has format {version!r}, and this deep-ep reads up to {VERSION}; upgrade deep-ep")
        for field in dataclasses.fields(cls):
            if type(fields.get(field.name)).__name__ != field.type:
                raise TraceError(f"its first line has no valid {field.name!r}")
        if not 0 <= fields["rank"] < fields["ranks"] <= _MAX_RANKS:
            raise TraceError(f"it claims to be of rank {fields['rank']} out of {fields['ranks']}")
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})


def marker(ranks: int, kind: int, count: int = 0) -> Array:
    """Returns a record that is not a call. `kind` is LOST, STALLED or CLOSED."""
    record = np.zeros(1, record_type(ranks))
    record["operation"], record["tokens"] = kind, min(count, 2**32 - 1)
    return record


def _open(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _read_header(file: io.BufferedIOBase) -> Header:
    try:
        return Header.decode(file.readline(_MAX_HEADER_BYTES))
    except _GZIP_ERRORS as error:
        raise TraceError(f"gzip cannot unpack it ({error})") from None


def read_header(path: Path) -> Header:
    with _open(path) as file:
        return _read_header(file)


class Contents(NamedTuple):
    calls: Array  # The records without the markers. The calls of each mode are in order.
    closed: bool
    stalled_seconds: int
    flaws: list[str]  # What is wrong with the file, in words for the user.
    loads: Array  # The LOADS records.


def read_contents(path: Path) -> Contents:
    body, flaws = bytearray(), []
    with _open(path) as file:
        dtype = record_type(_read_header(file).ranks)
        try:
            while piece := file.read1(_PIECE_BYTES):  # In pieces, so that an error loses only what follows it.
                body += piece
        except _GZIP_ERRORS as error:
            flaws.append(f"gzip cannot unpack all of it ({error})")
    whole, surplus = divmod(len(body), dtype.itemsize)
    records = np.frombuffer(body, dtype, whole)

    closed = CLOSED in records["operation"][-1:]
    if len(unknown := np.flatnonzero(~np.isin(records["operation"], [*Operation, LOADS, LOST, STALLED, CLOSED]))):
        records = records[: unknown[0]]
        flaws.append(f"it is damaged after {len(records)} records, and the rest is left out")
    elif surplus:
        flaws.append(f"it is cut short after {whole} records")
    elif not closed:
        flaws.append("it was not closed: its rank is still running or was killed, or it is cut short")
    lost, stalled = (int(records["tokens"][records["operation"] == kind].sum()) for kind in (LOST, STALLED))
    if lost:
        flaws.append(f"{lost} calls are missing, which came faster than they could be written")
    is_call = records["operation"] < LOADS
    # Markers usually come last. A slice then removes them without copying the calls.
    calls = records[: is_call.sum()] if is_call[: is_call.sum()].all() else records.compress(is_call)
    return Contents(calls, closed, stalled, flaws, records.compress(records["operation"] == LOADS))
