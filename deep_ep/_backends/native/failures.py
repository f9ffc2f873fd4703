"""Turns the records that kernels write about a failure or bad input (csrc/layout/status.hpp) into exceptions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from deep_ep import errors
from deep_ep._common.signature import Signature, mismatch

# The error for each `BadInput::Kind`, in the same order.
_BAD_INPUTS: tuple[Callable[[int, int, int], Exception], ...] = (
    errors.bad_expert,
    lambda expert, token, _: errors.repeated_expert(expert, token),
    errors.no_such_row,
    errors.too_many_rows,
)


def explain_bad_input(record: Any) -> Exception:
    return _BAD_INPUTS[record.kind](record.value, record.row, record.limit)


def explain_failure(record: Any, causes: Any, rank: int, timeout: float, has_gateways: bool) -> errors.DeepEPError:
    """`causes` is the native module's `Cause`."""
    operation, ranks = Signature(*record.ours).name, record.ranks
    if record.cause == causes.MISMATCH:
        return mismatch(rank, record.ours, ranks[0], record.theirs)
    if record.cause == causes.OVERWRITTEN:
        return errors.DeepEPError(
            f"{operation} found the low-latency region overwritten; call clean_low_latency_buffer on all ranks"
        )
    if record.reporter == rank:
        if record.cause == causes.TIMEOUT:
            return errors.timed_out(operation, ranks, timeout)
        if record.cause == causes.OVERFLOW:
            return errors.overflowed(rank, record.rows, record.output_rows, has_gateways)

    if record.cause == causes.TIMEOUT:
        return errors.timed_out_elsewhere(operation, record.reporter, ranks, timeout)
    if record.cause == causes.OVERFLOW:
        stopped = f"{operation} stopped because rank {record.reporter}"
        return errors.DeepEPError(f"{stopped} was sent more rows than its num_worst_tokens")
    error = errors.broken_off(operation, record.reporter, out_of_memory=record.cause == causes.OUT_OF_MEMORY)
    return errors.DeepEPError(str(error)) if record.reporter == rank else error
