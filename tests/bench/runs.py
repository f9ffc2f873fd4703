"""Runs `deep-ep bench` or `deep-ep check` on a pool's ranks, which saves starting new processes."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from deep_ep import cli
from deep_ep.tools.bench import machine

SMALL = "--tokens 24 --hidden 256 --experts 12 --topk 3 --seconds 0.001"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=lambda word: 1 / 0)


def run_here(rank, arguments, prepare, command="bench"):
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        patch.setattr(getattr(cli, command), "launch", lambda run_rank, options: run_rank(options))
        patch.setattr(machine, "_COPY_BYTES", 8 << 20)
        if prepare:
            prepare(patch, rank)
        return Outcome(cli.main([command, *arguments]), out.getvalue(), err.getvalue())


def bench(world, words="", *more, ranks=2, prepare=None):
    """Runs the command and returns rank 0's outcome. `prepare(monkeypatch, rank)` runs first on each rank."""
    first, *others = world(run_here, ranks, arguments=[*f"{SMALL} {words}".split(), *map(str, more)], prepare=prepare)
    assert all(outcome == (first.status, "", "") for outcome in others)
    return first
