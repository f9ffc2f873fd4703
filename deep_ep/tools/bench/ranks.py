"""How the ranks of a benchmark keep each other informed, so that they go on or stop together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class BenchError(Exception):
    """An error that all ranks raise at once. `status` is the command's exit status."""

    status = 2


class WrongResultError(BenchError):
    status = 1


def from_every_rank(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def require_agreement(settings: Mapping[str, object]) -> None:
    """Each node has its own command line. A rank that assumed other sizes for its peers would report wrong results."""
    first, *others = from_every_rank(settings)
    for rank, theirs in enumerate(others, start=1):
        for name, value in first.items():
            if theirs[name] != value:
                raise BenchError(f"ranks disagree on {name}: it is {value} on rank 0 and {theirs[name]} on rank {rank}")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wraps local work. If it raises `BenchError` on any rank, all ranks raise the lowest such rank's error.

    The ranks also leave the block together, so that one rank's long work does not count against a buffer's time-out.
    """
    ours = None
    try:
        yield
    except BenchError as error:
        ours = error
    if first := next(filter(None, from_every_rank(ours)), None):
        raise first
