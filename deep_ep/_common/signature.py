"""The signature that ranks compare at the start of every call, so that unlike calls give an error, never wrong data."""

from __future__ import annotations

import enum
import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from deep_ep._common.cast import Cast
from deep_ep.errors import MismatchError


class Operation(enum.IntEnum):
    DISPATCH = 1
    CACHED_DISPATCH = 2
    COMBINE = 3
    LOW_LATENCY_DISPATCH = 4
    LOW_LATENCY_COMBINE = 5
    CLEAN_LOW_LATENCY_BUFFER = 6
    # Only ElasticBuffer makes the calls below.
    COMPACT_DISPATCH = 7
    EXPANDED_DISPATCH = 8
    CACHED_EXPANDED_DISPATCH = 9
    EXPANDED_COMBINE = 10
    BARRIER = 11

    def __str__(self) -> str:
        return self.name.lower() if "LOW_LATENCY" in self.name else self.name.lower().replace("_", " ")


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    """A 31-bit number for a dtype. It is a hash of the name, so it is the same in every process."""
    return zlib.crc32(str(dtype).encode()) >> 1


def _dtype_name(code: int) -> str:
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return next((str(dtype) for dtype in dtypes if dtype_code(dtype) == code), "none")


class Signature(NamedTuple):
    """A call's operation, sizes and types, as ten 32-bit words. A field is 0 if the call has no such value."""

    operation: int
    hidden: int = 0
    dtype: int = 0
    num_experts: int = 0
    topk: int = 0
    index_dtype: int = 0
    scale_columns: int = 0
    scale_dtype: int = 0
    capacity: int = 0
    cast: int = 0  # A `Cast`. ElasticBuffer casts nothing, and uses this field to say whether there are weights.

    @property
    def name(self) -> str:
        return str(Operation(self.operation))


# What error messages call the fields whose names differ from those of the caller's arguments.
_LOW_LATENCY_NAMES = {"capacity": "num_max_dispatch_tokens_per_rank", "cast": "(use_fp8, round_scale, use_ue8m0)"}
_ELASTIC_NAMES = {
    "capacity": "num_max_tokens_per_rank (pass the maximum over all ranks)",
    "cast": "the number of topk_weights tensors",
}


def _difference(operation: str, field: str, values: dict[int, int]) -> str:
    """Describes how one field differs, given its value on each rank."""
    low_latency = "low_latency" in operation

    def show(value: int) -> object:
        if field == "cast" and low_latency:
            return tuple(value >= cast for cast in (Cast.FP8, Cast.FP8_POWER_OF_TWO, Cast.FP8_UE8M0))
        return _dtype_name(value) if field.endswith("dtype") else value

    name = (_LOW_LATENCY_NAMES if low_latency else _ELASTIC_NAMES).get(field, field)
    return f"{name} is " + " and ".join(f"{show(value)} on rank {rank}" for rank, value in values.items())


def mismatch(rank: int, ours: Sequence[int], peer: int, theirs: Sequence[int]) -> MismatchError:
    """Returns the error for two ranks whose call headers differ. If the signatures are equal, the routes differed."""
    a, b = Signature(*ours), Signature(*theirs)
    if a.operation != b.operation:
        return MismatchError(f"rank {rank} called {a.name} while rank {peer} called {b.name}")
    differences = [
        _difference(a.name, field, {rank: x, peer: y})
        for field, x, y in zip(Signature._fields, a, b, strict=True)
        if x != y
    ]
    detail = "; ".join(differences) or f"the handles of ranks {rank} and {peer} come from different dispatches"
    return MismatchError(f"ranks disagree in {a.name}: {detail}")
