"""Makes each call once and compares every element that it returns, before handing it out to be timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from deep_ep import fp8
from deep_ep.tools.bench.callers import Caller, Operation, Received
from deep_ep.tools.bench.ranks import WrongResultError, together

_PART_ELEMENTS = 1 << 24  # Rows are made a part at a time, so that checking takes little memory.


class Trial:
    def __init__(self, caller: Caller, name: str) -> None:
        self._caller, self._name, self._batch = caller, name, caller.batch
        self._due = self._batch.arrivals(caller.suite.expanded)
        self.received_rows = len(self._due.tokens)

    def checked_call(self, operation: Operation) -> Callable[[], object]:
        caller, use_fp8 = self._caller, operation is Operation.FP8_DISPATCH
        first = caller.dispatch(use_fp8)
        self._check_dispatch(Operation.FP8_DISPATCH if use_fp8 else Operation.DISPATCH, first)
        handle = first.handle

        if operation is Operation.CACHED_DISPATCH:
            self._check_dispatch(operation, caller.dispatch_again(handle))
            return lambda: caller.dispatch_again(handle)
        if operation is Operation.COMBINE:
            y = self._answer(first)
            out, due = caller.combine(y, handle), self._batch.combined(caller.suite.expanded, caller.suite.fused)
            with together():
                self._compare(operation, "x", out, due)
            return lambda: caller.combine(y, handle)
        return lambda: caller.dispatch(use_fp8)

    def _check_dispatch(self, operation: Operation, got: Received) -> None:
        due, (rows, scales) = self._due, got.x if isinstance(got.x, tuple) else (got.x, None)
        with together():
            if got.counts is not None:
                self._compare(operation, "counts", torch.as_tensor(got.counts).to(due.counts), due.counts)
            used = self._caller.used_rows(rows, got.counts)
            if len(used) != self.received_rows:
                raise self._wrong(operation, f"there are {len(used)} rows, and should be {self.received_rows}")
            if got.indices is not None and due.indices is not None:
                self._compare(operation, "indices", got.indices, due.indices)
            if got.weights is not None:
                self._compare(operation, "weights", got.weights[used].where(due.weights != 0, 0), due.weights)

            rows, scales = rows.flatten(0, -2), None if scales is None else scales.flatten(0, -2)
            for part in self._parts():
                sent = self._batch.rows(due.tokens[part])
                if scales is None:
                    self._compare(operation, "x", rows[used[part]], sent, part.start)
                    continue
                values, due_scales = fp8.quantize_fp8(sent)
                self._compare(operation, "x", rows.view(torch.uint8)[used[part]], values.view(torch.uint8), part.start)
                self._compare(operation, "scales", scales[used[part]], due_scales, part.start)

    def _answer(self, received: Received) -> torch.Tensor:
        """Stands for the experts. No two answer alike, so a combine cannot pass with a row from the wrong one."""
        y, used = received.x, self._caller.used_rows(received.x, received.counts)
        for part in self._parts():
            y.view(-1, y.size(-1))[used[part]] = self._batch.rows(self._due.tokens[part], self._due.destinations[part])
        return y

    def _parts(self) -> Iterator[slice]:
        step = _PART_ELEMENTS // self._batch.shape.hidden
        return (slice(start, start + step) for start in range(0, self.received_rows, step))

    def _compare(self, operation: Operation, what: str, got: torch.Tensor, due: torch.Tensor, first: int = 0) -> None:
        if got.shape != due.shape:
            raise self._wrong(operation, f"{what} has shape {list(got.shape)}, and should have {list(due.shape)}")
        if not torch.equal(got, due):
            row, *rest = place = tuple((got != due).nonzero()[0].tolist())
            found, right = got[place].item(), due[place].item()
            raise self._wrong(operation, f"{what}{[first + row, *rest]} is {found}, and should be {right}")

    def _wrong(self, operation: Operation, detail: str) -> WrongResultError:
        return WrongResultError(f"wrong result on rank {self._batch.rank} ({self._name}: {operation.value}): {detail}")
