"""A call's record, and the bounded ring that holds the latest ones. Both are laid out as in csrc/layout/trace.hpp."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

SLOTS = 1 << 14
HEAD_BYTES = 1152
FIRST_SPAN, SECOND_SPAN = 0, 1


def record_type(ranks: int) -> np.dtype[Any]:
    """Returns the dtype of one call's record in a group of `ranks`. docs/tracing.md explains the fields."""
    return np.dtype(
        [
            ("start_ns", "<i8", 2),
            ("end_ns", "<i8", 2),
            ("sequence", "<i8"),
            ("busiest_expert", "<u4"),
            ("busiest_rows", "<u4"),
            ("waited_ns", "<f4", 2),
            ("operation", "<u2"),
            ("layer", "<u2"),
            *((name, "<u4") for name in ("tokens", "row_bytes", "failed", "experts", "expert_rows")),
            ("peers", [("waited_ns", "<f4"), ("rows", "<u4")], (ranks,)),
        ]
    )


def has_ended(records: Array) -> Array:
    """Whether the last span that each call has begun is over."""
    return np.maximum(*records["end_ns"].T).T >= np.maximum(*records["start_ns"].T).T


class TraceRing:
    """A ring of call records in host memory. A subclass can make that memory a mirror of a ring on the GPU."""

    def __init__(self, ranks: int, memory: Array | None = None) -> None:
        memory = np.zeros(self.bytes(ranks), np.uint8) if memory is None else memory
        self._calls = memory[:8].view("<i8")
        self._records = memory[HEAD_BYTES:].view(record_type(ranks))

    @staticmethod
    def bytes(ranks: int) -> int:
        return HEAD_BYTES + SLOTS * record_type(ranks).itemsize

    def _refresh(self, part: Array) -> None:
        """Brings a view of the memory up to date before it is read. Only a mirror has anything to do here."""

    def calls(self) -> int:
        """Returns how many calls have been recorded, including those that have been overwritten."""
        self._refresh(self._calls)
        return int(self._calls[0])

    def read(self, first: int) -> tuple[int, Array]:
        """Reads the records from number `first` on. Returns how many of them were overwritten, and the rest."""
        end = self.calls()
        begin = max(first, end - SLOTS)
        slices = (
            self._records[begin % SLOTS :][: end - begin],
            self._records[: max(begin % SLOTS + end - begin - SLOTS, 0)],
        )
        for view in slices:
            self._refresh(view)
        records = np.concatenate(slices)
        # More calls may have overwritten the oldest records during the copy. A call that is not yet counted writes its
        # own record and clears the next one, so two further slots cannot be trusted.
        intact = min(max(begin, self.calls() + 2 - SLOTS), end)
        return intact - first, records[intact - begin :]

    def append(self, **fields: Any) -> np.void:
        """Adds a record for a backend that runs on the host. Writing to the result updates the ring."""
        slot = self._calls[0] % SLOTS
        self._records[slot] = 0
        record = self._records[slot]
        for name, value in fields.items():
            record[name] = value
        self._calls += 1
        return record
