"""This package's exceptions, and the error messages that its backends share.

An argument that fails the checks before a call raises a plain `ValueError` or `TypeError`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class DeepEPError(RuntimeError):
    """The base of this package's errors."""


class PeerTimeoutError(DeepEPError):
    """Some ranks did not answer in time, have gone, or left a call unfinished. `ranks` has their group ranks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class MismatchError(DeepEPError):
    """Ranks made different calls, or passed different values where they must agree."""


class ExpertIdError(DeepEPError, ValueError):
    """An expert id was out of range and treated as -1, or repeated where it may not be. The buffer still works.

    A normal-mode call finishes before it raises this. `result` is then what the call would have returned, so that the
    rank can go on with its peers.
    """

    result: Any = None


class MaxRowsError(DeepEPError):
    """A batch had more rows for some rank than its layer's `max_rows`. `rows` is the most that any rank was to get.

    That call's results were NaN on all ranks. The layer still works. `dispatcher` is its `Dispatcher`, whose `max_rows`
    is the layer's.
    """

    def __init__(self, message: str, rows: int = 0, dispatcher: Any = None) -> None:
        super().__init__(message)
        self.rows, self.dispatcher = rows, dispatcher

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.rows)  # A dispatcher means nothing in another process.


class NvshmemUnavailableError(DeepEPError):
    """What was asked for needs NVSHMEM, which this installation cannot provide."""


class SetupError(DeepEPError):
    """Something is missing from this installation or this machine."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason}. To fix that, {self.fix}; or set DEEP_EP_BACKEND=collective to use torch.distributed"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def timed_out(operation: str, ranks: list[int], seconds: float) -> PeerTimeoutError:
    return PeerTimeoutError(
        f"{operation} gave up on {name_ranks(ranks)} after {seconds:g} s. Every rank must make the same calls in the "
        "same order; if it is only slow, raise timeout= or DEEP_EP_TIMEOUT",
        ranks,
    )


def timed_out_elsewhere(operation: str, reporter: int, ranks: list[int], seconds: float) -> PeerTimeoutError:
    message = f"{operation} stopped because rank {reporter} gave up on {name_ranks(ranks)}"
    return PeerTimeoutError(f"{message} (the limit here is {seconds:g} s)", ranks)


def timed_out_on_nccl(operation: str, peers: list[int], seconds: float) -> PeerTimeoutError:
    """A batch of NCCL transfers does not tell which of its peers is absent, and cannot be taken back."""
    return PeerTimeoutError(
        f"{timed_out(operation, peers, seconds)}. NCCL cannot cancel the transfer, so the current stream stays blocked "
        "until torch's watchdog ends the process. On a gloo group, a job survives this",
        peers,
    )


def broken_off(operation: str, rank: int, out_of_memory: bool) -> PeerTimeoutError:
    """The error for the peers of a rank whose call raised an exception of its own, and so will never finish."""
    cause = "ran out of memory" if out_of_memory else "broke off its call"
    return PeerTimeoutError(f"{operation} stopped because rank {rank} {cause}", [rank])


def not_delivered(seconds: float) -> DeepEPError:
    return DeepEPError(
        f"the network has not delivered all that this rank sent within {seconds:g} s; a peer or a link may be down"
    )


def destroyed() -> DeepEPError:
    return DeepEPError("this buffer has been destroyed")


def overflowed(rank: int, rows: int, fixed_rows: int, has_gateways: bool = False) -> DeepEPError:
    message = f"dispatch brings {rows} rows to rank {rank}, whose num_worst_tokens is only {fixed_rows}"
    if has_gateways:
        message += (
            ". On several nodes, these may be rows that it passes on to its node. Give all ranks of a node the same "
            "num_worst_tokens, max_rows or num_permuted_tokens"
        )
    return DeepEPError(message)


def bad_expert(expert: int, token: int, experts: int) -> ExpertIdError:
    return ExpertIdError(
        f"topk_idx has expert id {expert} for token {token}; allowed are 0 to {experts - 1}, and -1 for no expert"
    )


def bad_expert_on(rank: int) -> ExpertIdError:
    return ExpertIdError(
        f"topk_idx on rank {rank} has an expert id that is out of range or repeated; that rank's error names the token"
    )


def repeated_expert(expert: int, token: int) -> ExpertIdError:
    return ExpertIdError(
        f"topk_idx names expert {expert} twice for token {token}; with do_expand=True each may be named once"
    )


def no_such_row(value: int, row: int, rows: int) -> ValueError:
    return ValueError(f"handle.recv_src_metadata[{row}] names row {value}; x has rows 0 to {rows - 1}, and -1 is none")


def too_many_rows(count: int, row: int, most: int) -> ValueError:
    return ValueError(
        f"handle.recv_src_metadata[{row}] names {count} rows, but that token has only {most} experts here"
    )
