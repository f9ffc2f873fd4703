"""Writes the trace record of a call on the host, in the same form as the kernels write theirs on the device."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from deep_ep._backends.waiting import Transfers
from deep_ep._common.signature import Signature
from deep_ep.tracing.ring import FIRST_SPAN, TraceRing


class CallTrace:
    """What a call reports to tracing. This base class ignores all of it, and is used while tracing is off."""

    def begin(self, span: int) -> None:
        """Starts one of the call's two timed spans."""

    def end(self, failed: bool = False) -> None:
        """Ends the current span."""

    def sent(self, rows: Mapping[int, int], row_bytes: int) -> None:
        """Records how many rows go to each rank, and the size of a row."""

    def routed(self, per_expert: torch.Tensor) -> None:
        """Records the total and the largest of the local experts' row counts."""

    def waiting(self, transfers: Transfers) -> contextlib.AbstractContextManager[object]:
        """Returns a context that wraps a wait for these transfers, and records how long each peer took."""
        return contextlib.nullcontext()


UNTRACED = CallTrace()


class _RecordedCallTrace(CallTrace):
    """Writes what the call reports into its record in the trace ring."""

    def __init__(self, record: Any, span: int) -> None:
        self._record, self._span = record, span

    def begin(self, span: int) -> None:
        self._span = span
        self._record["start_ns"][span] = time.monotonic_ns()

    def end(self, failed: bool = False) -> None:
        self._record["failed"] = failed
        self._record["end_ns"][self._span] = time.monotonic_ns()

    def sent(self, rows: Mapping[int, int], row_bytes: int) -> None:
        self._record["peers"]["rows"][list(rows)] = list(rows.values())
        self._record["row_bytes"] = row_bytes

    def routed(self, per_expert: torch.Tensor) -> None:
        counts, record = per_expert.tolist(), self._record
        record["busiest_rows"], record["busiest_expert"] = max((rows, expert) for expert, rows in enumerate(counts))
        record["experts"], record["expert_rows"] = len(counts), sum(counts)

    @contextlib.contextmanager
    def waiting(self, transfers: Transfers) -> Iterator[None]:
        start = time.monotonic_ns()
        ends: dict[Future[Any], int] = {}
        late: dict[int, Sequence[Future[Any]]] = {}
        for peer, futures in transfers.items():
            late[peer] = [future for future in futures if not future.done()]
            for future in late[peer]:
                future.add_done_callback(lambda done: ends.setdefault(done, time.monotonic_ns()))
        try:
            yield
        finally:
            now = time.monotonic_ns()
            waits = [max((ends.get(f, now) - start for f in futures), default=0) for futures in late.values()]
            self._record["peers"]["waited_ns"][list(late)] += waits
            self._record["waited_ns"][self._span] += max(waits, default=0)


def start_trace(
    ring: TraceRing | None, call_number: int, signature: Signature, tokens: int, start_ns: int, span: int = FIRST_SPAN
) -> CallTrace:
    """Appends a record for a call whose `span` began at `start_ns`. Without a ring, nothing is recorded."""
    if ring is None:
        return UNTRACED
    starts = (start_ns, 0) if span == FIRST_SPAN else (0, start_ns)
    record = ring.append(
        sequence=call_number, operation=signature.operation, layer=signature.layer, tokens=tokens, start_ns=starts
    )
    return _RecordedCallTrace(record, span)
