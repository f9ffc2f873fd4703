"""A call's record, and the bounded ring that holds the latest ones. Both are laid out as in csrc/layout/trace.hpp."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

SLOTS = 1 << 14
HEAD_BYTES = 1152
FIRST_SPAN, SECOND_SPAN = 0, 1


def record_type(ranks: int) -> np.dtype[Any]:
    """docs/tracing.md explains the fields."""
    return np.dtype(
        [
            ("start_ns", "<i8", 2),
            ("end_ns", "<i8", 2),
            ("sequence", "<i8"),
            ("busiest_expert", "<u4"),
            ("busiest_rows", "<u4"),
            ("waited_ns", "<f4", 2),
            *((name, "<u4") for name in ("operation", "tokens", "row_bytes", "failed", "experts", "expert_rows")),
            ("peers", [("waited_ns", "<f4"), ("rows", "<u4")], (ranks,)),
        ]
    )


def has_ended(records: Array) -> Array:
    """Whether the last span that each call has begun is over."""
    return np.maximum(*records["end_ns"].T) >= np.maximum(*records["start_ns"].T)


class Ring:
    """In host memory. A subclass can make that a mirror of the device's."""

    def __init__(self, ranks: int, memory: Array | None = None) -> None:
        memory = np.zeros(self.bytes(ranks), np.uint8) if memory is None else memory
        self._calls = memory[:8].view("<i8")
        self._records = memory[HEAD_BYTES:].view(record_type(ranks))

    @staticmethod
    def bytes(ranks: int) -> int:
        return HEAD_BYTES + SLOTS * record_type(ranks).itemsize

    def _refresh(self, part: Array) -> None:
        """Brings a part of the memory up to date."""

    def calls(self) -> int:
        self._refresh(self._calls)
        return int(self._calls[0])

    def read(self, first: int) -> tuple[int, Array]:
        """The records from number `first` on. Returns how many of those have been overwritten, and the others."""
        end = self.calls()
        begin = max(first, end - SLOTS)
        stretches = (
            self._records[begin % SLOTS :][: end - begin],
            self._records[: max(begin % SLOTS + end - begin - SLOTS, 0)],
        )
        for stretch in stretches:
            self._refresh(stretch)
        records = np.concatenate(stretches)
        # Calls went on meanwhile. One that is not yet counted writes its own record, and clears the next.
        intact = min(max(begin, self.calls() + 2 - SLOTS), end)
        return intact - first, records[intact - begin :]

    def append(self, **fields: Any) -> np.void:
        """For a host that keeps its own records. Writing to the result writes to the ring."""
        slot = self._calls[0] % SLOTS
        self._records[slot] = 0
        record = self._records[slot]
        for name, value in fields.items():
            record[name] = value
        self._calls += 1
        return record
