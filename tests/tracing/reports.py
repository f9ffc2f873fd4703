"""Runs `deep-ep report`, and writes synthetic traces of runs that are too large for a test."""

import contextlib
import io
import json

import numpy as np

from deep_ep import cli
from deep_ep._common.signature import Operation
from deep_ep.tracing import format, ring


def report(*arguments):
    """Runs the command, and returns its exit status, standard output and standard error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = cli.main(["report", *map(str, arguments)])
    return status, out.getvalue(), err.getvalue()


def findings(folder):
    status, out, err = report(folder, "--json")
    assert status == 0, err
    (run,) = json.loads(out, parse_constant=lambda word: 1 / 0)["runs"]
    return run


def simulate(folder, ranks=4, calls=60, late=2, host="host", label="", group="group", same_clocks=False):
    """Writes traces of cached dispatches that take 50 us each, and returns their paths.

    Ranks work for 100 us between calls, and rank `late` for 2 ms more before every third. Their clocks are up to a day
    apart, and drift by up to 50 us a second.
    """
    random = np.random.default_rng(0)
    work = 100_000 + random.integers(2000, size=(calls, ranks))
    work[::3, late] += 2_000_000
    ends = np.cumsum(work.max(1) + 50_000)
    starts = np.concatenate([[0], ends[:-1]])[:, None] + work
    paths = []
    for rank in range(ranks):
        offset, rate = (1, 1) if same_clocks else (random.integers(1, 86400e9), 1 + random.uniform(-5e-5, 5e-5))
        records = np.zeros(calls, ring.record_type(ranks))
        records["operation"], records["sequence"] = Operation.CACHED_DISPATCH, np.arange(calls) + 1
        records["tokens"], records["row_bytes"], records["peers"]["rows"] = 16, 1000, 4
        records["start_ns"][:, 1], records["end_ns"][:, 1] = offset + rate * starts[:, rank], offset + rate * ends
        records["peers"]["waited_ns"] = (starts - starts[:, [rank]]).clip(0)
        records["waited_ns"][:, 1] = records["peers"]["waited_ns"].max(1)
        header = format.Header(group, 1, 0, ranks, "cuda", rank, rank, host, label, "2026-01-01T00:00:00")
        paths.append(folder / f"{group}{rank}.trace")
        paths[-1].write_bytes(header.encode() + records.tobytes() + format.marker(ranks, format.CLOSED).tobytes())
    return paths
