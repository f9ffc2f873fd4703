"""The signature that ranks compare at the start of every call, so that unlike calls give an error, never wrong data."""

from __future__ import annotations

import enum
import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from deep_ep._common.cast import Cast
from deep_ep.errors import MismatchError

_LAYER_SHIFT = 16
MAX_TRACED_LAYER = (1 << 15) - 1  # The words of a signature are signed.

_LAYER = "the deep_ep.nn layer that is called (all ranks must call the same one, and copy it equally often)"
# The two causes of a mismatch that no value shows.
_OTHER_HANDLE = "the handles of ranks {} and {} come from different dispatches"
_OTHER_MODE = (
    "ranks {} and {} differ in the layer's spare_slots, min_rows, mode (train or eval) or trained weights. With "
    "max_rows, all ranks must change those in the same call. Make the layer anew to go on"
)


class Operation(enum.IntEnum):
    DISPATCH = 1
    CACHED_DISPATCH = 2
    COMBINE = 3
    LOW_LATENCY_DISPATCH = 4
    LOW_LATENCY_COMBINE = 5
    CLEAN_LOW_LATENCY_BUFFER = 6
    # `Buffer` makes none of the calls below.
    COMPACT_DISPATCH = 7
    EXPANDED_DISPATCH = 8
    CACHED_EXPANDED_DISPATCH = 9
    EXPANDED_COMBINE = 10
    BARRIER = 11
    # The calls below are for balancing and for HybridEPBuffer. Each is one of those above under another name.
    EXPERT_COUNTS = 12
    BALANCED_DISPATCH = 13  # Its experts include the spare slots.
    PROBS_COMBINE = 14
    # The transfers of redundant experts, in which a row is one expert's tensor.
    LB_PREFETCH_DISPATCH = 15
    LB_REDUCE_COMBINE = 16

    def __str__(self) -> str:
        return self.name.lower() if "LOW_LATENCY" in self.name else self.name.lower().replace("_", " ")


def checksum(value: object) -> int:
    """A 31-bit number for a value. It is a hash of its text, so it is the same in every process."""
    return zlib.crc32(str(value).encode()) >> 1


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    return checksum(dtype)


def _dtype_name(code: int) -> str:
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return next((str(dtype) for dtype in dtypes if dtype_code(dtype) == code), "none")


# The dtypes that indices and scales may have. None stands for a call without that tensor.
_COLUMN_DTYPES = list(itertools.product((None, torch.int64, torch.int32), (None, torch.float32, torch.int32)))
column_dtypes_code = {pair: code for code, pair in enumerate(_COLUMN_DTYPES)}


class Signature(NamedTuple):
    """A call's operation, sizes and types, as ten 32-bit words. A field is 0 if the call has no such value.

    The transfers of redundant experts use some fields otherwise, as `describe` shows. The exchange of counts has a
    checksum of the layer's options in `capacity`.
    """

    # Kernels copy this word into a call's trace record. Its upper half is 0, unless `in_layer` has set it.
    operation_and_layer: int
    hidden: int = 0
    dtype: int = 0
    num_experts: int = 0
    topk: int = 0
    column_dtypes: int = 0  # Those of the indices and of the scales, as in `column_dtypes_code`.
    scale_columns: int = 0
    capacity: int = 0  # A combine in normal mode has none, and says here whether ranks add up their expanded rows.
    cast: int = 0  # A `Cast`. ElasticBuffer casts nothing, and uses this field to say whether there are weights.
    # With a handle, the number of the buffer that made it. In a dispatch of `deep_ep.nn`, the number of the layer.
    origin: int = 0

    @property
    def operation(self) -> int:
        return self.operation_and_layer % (1 << _LAYER_SHIFT)

    @property
    def layer(self) -> int:
        return self.operation_and_layer >> _LAYER_SHIFT

    def in_layer(self, layer: int) -> Signature:
        """Adds the number that traces have for a layer of `deep_ep.nn`. It is at most `MAX_TRACED_LAYER`; 0 is none."""
        return self._replace(operation_and_layer=self.operation | layer << _LAYER_SHIFT) if layer else self

    @property
    def name(self) -> str:
        return str(Operation(self.operation))

    def describe(self) -> dict[str, object]:
        """The values that ranks must agree on, under the names by which the caller knows them."""
        if self.operation in (Operation.LB_PREFETCH_DISPATCH, Operation.LB_REDUCE_COMBINE):
            return {
                "the checksum of the slots' sizes and places": self.hidden,
                "the slots' dtype": _dtype_name(self.dtype),
                "the number of local experts": self.num_experts,
                "the number of slots": self.topk,
                "the checksum of redundancy_mapping": self.origin,
            }
        if self.operation == Operation.EXPERT_COUNTS:
            return {"num_experts": self.num_experts, _LAYER: f"number {self.origin}"}
        index_dtype, scale_dtype = _COLUMN_DTYPES[self.column_dtypes]
        values = {
            "hidden": self.hidden,
            "dtype": _dtype_name(self.dtype),
            "num_experts": self.num_experts,
            "topk": self.topk,
            "index_dtype": index_dtype or "none",
            "scale_columns": self.scale_columns,
            "scale_dtype": scale_dtype or "none",
        }
        if "low_latency" in self.name:
            switches = tuple(self.cast >= cast for cast in (Cast.FP8, Cast.FP8_POWER_OF_TWO, Cast.FP8_UE8M0))
            values["num_max_dispatch_tokens_per_rank"] = self.capacity
            values["(use_fp8, round_scale, use_ue8m0)"] = switches
        else:
            if "combine" in self.name:
                values["allow_multiple_reduction"] = bool(self.capacity)
            else:
                values["num_max_tokens_per_rank (pass the maximum over all ranks)"] = self.capacity
            values["the number of probs or topk_weights tensors"] = self.cast
        if self.operation == Operation.EXPANDED_DISPATCH:
            values[_LAYER] = f"number {self.origin}"
        return values


def mismatch(rank: int, ours: Sequence[int], peer: int, theirs: Sequence[int]) -> MismatchError:
    """Returns the error for two ranks whose call headers differ."""
    a, b = Signature(*ours), Signature(*theirs)
    if b.operation not in set(Operation):
        return MismatchError(
            f"rank {rank} called {a.name}, and got the signal of rank {peer} without a valid call header. Either the "
            "network let the signal overtake its data, or something has overwritten the buffer"
        )
    if a.operation != b.operation:
        shares_counts = Operation.EXPERT_COUNTS in (a.operation, b.operation)
        hint = "; max_rows, spare_slots and non_blocking, which exchange the counts, must be set on all ranks or none"
        return MismatchError(f"rank {rank} called {a.name} while rank {peer} called {b.name}" + hint * shares_counts)
    differences = [
        f"{name} is {x} on rank {rank} and {y} on rank {peer}"
        for (name, x), y in zip(a.describe().items(), b.describe().values(), strict=True)
        if x != y
    ]
    unnamed = _OTHER_MODE if a.operation == Operation.EXPERT_COUNTS else _OTHER_HANDLE
    detail = "; ".join(differences) or unnamed.format(rank, peer)
    return MismatchError(f"ranks disagree in {a.name}: {detail}")
