"""Makes each call once and checks every element that it returns, before the call is timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from deep_ep import fp8
from deep_ep.tools.bench.callers import Caller, CallKind, DispatchOutput
from deep_ep.tools.bench.ranks import WrongResultError, together

# Expected rows are computed this many elements at a time, so that checking takes little memory.
_SLICE_ELEMENTS = 1 << 24


class Trial:
    def __init__(self, caller: Caller, name: str) -> None:
        self._caller, self._name, self._batch = caller, name, caller.batch
        with together():
            self._expected = self._batch.dispatched(caller.suite.expanded)
        self.received_rows = len(self._expected.tokens)

    def checked_call(self, operation: CallKind) -> Callable[[], object]:
        """Checks one call of this kind, and returns a function that repeats it."""
        caller, use_fp8 = self._caller, operation is CallKind.FP8_DISPATCH
        first = caller.dispatch(use_fp8)
        self._check_dispatch(CallKind.FP8_DISPATCH if use_fp8 else CallKind.DISPATCH, first)
        handle = first.handle

        if operation is CallKind.CACHED_DISPATCH:
            self._check_dispatch(operation, caller.dispatch_again(handle))
            return lambda: caller.dispatch_again(handle)
        if operation is CallKind.COMBINE:
            with together():
                y = self._expert_outputs(first)
            out, expected = caller.combine(y, handle), self._batch.combined(caller.suite.expanded, caller.suite.fused)
            with together():
                self._compare(operation, "x", out, expected)
            return lambda: caller.combine(y, handle)
        return lambda: caller.dispatch(use_fp8)

    def _check_dispatch(self, operation: CallKind, got: DispatchOutput) -> None:
        expected, (rows, scales) = self._expected, got.x if isinstance(got.x, tuple) else (got.x, None)
        with together():
            if got.counts is not None:
                self._compare(operation, "counts", torch.as_tensor(got.counts).to(expected.counts), expected.counts)
            used = self._caller.used_rows(rows, got.counts)
            if len(used) != self.received_rows:
                raise self._wrong(operation, f"there are {len(used)} rows, and should be {self.received_rows}")
            if got.indices is not None and expected.indices is not None:
                self._compare(operation, "indices", got.indices, expected.indices)
            if got.weights is not None:
                self._compare(operation, "weights", got.weights[used].where(expected.weights != 0, 0), expected.weights)

            rows, scales = rows.flatten(0, -2), None if scales is None else scales.flatten(0, -2)
            for block in self._slices():
                sent = self._batch.rows(expected.tokens[block])
                if scales is None:
                    self._compare(operation, "x", rows[used[block]], sent, block.start)
                    continue
                values, expected_scales = fp8.quantize_fp8(sent)
                self._compare(
                    operation, "x", rows.view(torch.uint8)[used[block]], values.view(torch.uint8), block.start
                )
                self._compare(operation, "scales", scales[used[block]], expected_scales, block.start)

    def _expert_outputs(self, received: DispatchOutput) -> torch.Tensor:
        """Stands in for the experts. Their outputs all differ, so a combine that takes the wrong row cannot pass."""
        y, used = received.x, self._caller.used_rows(received.x, received.counts)
        for block in self._slices():
            y.view(-1, y.size(-1))[used[block]] = self._batch.rows(
                self._expected.tokens[block], self._expected.destinations[block]
            )
        return y

    def _slices(self) -> Iterator[slice]:
        step = _SLICE_ELEMENTS // self._batch.shape.hidden
        return (slice(start, start + step) for start in range(0, self.received_rows, step))

    def _compare(
        self, operation: CallKind, what: str, got: torch.Tensor, expected: torch.Tensor, first: int = 0
    ) -> None:
        if got.shape != expected.shape:
            raise self._wrong(operation, f"{what} has shape {list(got.shape)}, and should have {list(expected.shape)}")
        if not torch.equal(got, expected):
            row, *rest = place = tuple((got != expected).nonzero()[0].tolist())
            found, right = got[place].item(), expected[place].item()
            raise self._wrong(operation, f"{what}{[first + row, *rest]} is {found}, and should be {right}")

    def _wrong(self, operation: CallKind, detail: str) -> WrongResultError:
        return WrongResultError(f"wrong result on rank {self._batch.rank} ({self._name}: {operation.value}): {detail}")
