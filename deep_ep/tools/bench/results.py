"""What a benchmark found. `--json` prints this, and the text and the plot are made from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from deep_ep.tools.bench.batch import BatchShape
from deep_ep.tools.formatting import counted

NEAR_ENOUGH = 0.05  # A time that is within this fraction of the best counts as equally good.


@dataclass
class Figure:
    """The measurement of one kind of call at one SM count. Field names in this file are keys of `--json`."""

    operation: str
    sms: int | None  # None where the number of SMs cannot be chosen.
    us: float
    host_us: float
    samples: int
    gb_per_s: float  # Counts the rows that the busiest rank receives in a dispatch, or returns in a combine.
    floor_us: float  # The time to read the inputs and write the outputs once, at the speed of a plain copy.
    share_of_copy_limit: float
    baseline_us: float


@dataclass
class Table:
    title: str
    mode: str
    interface: str
    layout: str
    shape: BatchShape
    figures: list[Figure]
    recommended_sms: int | None  # None unless several SM counts were tried.

    def by_operation(self) -> dict[str, list[Figure]]:
        return {f.operation: [each for each in self.figures if each.operation == f.operation] for f in self.figures}


@dataclass
class Results:
    deep_ep: str
    torch: str
    backend: str
    device: str
    ranks: int
    ranks_per_device: int
    baseline_backend: str
    copy_gb_per_s: float
    notes: list[str]
    tables: list[Table]

    @property
    def title(self) -> str:
        ranks = counted(self.ranks, "rank")
        return f"deep-ep {self.deep_ep}, torch {self.torch}: {ranks} on {self.device}, {self.backend} backend"


def recommend(figures: Sequence[Figure]) -> int | None:
    """Returns the fewest SMs whose total time is within NEAR_ENOUGH of the best, or None if there was no sweep."""
    totals = {f.sms: sum(each.us for each in figures if each.sms == f.sms) for f in figures if f.sms is not None}
    if len(totals) < 2:
        return None
    return min(sms for sms, us in totals.items() if us <= (1 + NEAR_ENOUGH) * min(totals.values()))
