"""Argument checks, which run before anything is sent. Each error names the argument, its value and what is allowed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._common import limits

INDEX_TYPES = (torch.int64, torch.int32)


def process_group(group: object) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a torch.distributed.ProcessGroup that this rank is in")
    return group


def integer(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        raise ValueError(
            f"{name} is {number}; it must be " + (f"at least {low}" if high is None else f"{low} to {high}")
        )
    return number


def tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """Returns `value` if it is a dense tensor as described. A string in `shape` names a size that may be anything."""
    if not isinstance(value, torch.Tensor):
        found = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {found}; it must be a tensor of shape {_show(shape)}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; it must be dense")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    sizes = value.shape
    if sizes != shape and not _fits(sizes, shape):
        raise ValueError(f"{name} has shape {_show(sizes)}; it must be {_show(shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, like the call's other tensors")
    return value


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    for size, wanted in zip(sizes, shape, strict=False):
        if size != wanted and not isinstance(wanted, str):
            return False
    return len(sizes) == len(shape)


def _show(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def hidden_size(name: str, hidden: int, element_bytes: int) -> None:
    if not 0 < hidden <= limits.MAX_HIDDEN:
        raise ValueError(f"{name} has hidden size {hidden}; it must be 1 to {limits.MAX_HIDDEN}")
    if hidden * element_bytes % limits.ROW_ALIGNMENT:
        raise ValueError(
            f"{name} has hidden size {hidden}, which makes rows of {hidden * element_bytes} bytes; "
            f"rows must be a multiple of {limits.ROW_ALIGNMENT} bytes"
        )


def columns(name: str, value: torch.Tensor, most: int) -> torch.Tensor:
    if not 0 < value.shape[1] <= most:
        raise ValueError(f"{name} has {value.size(1)} columns; it must have 1 to {most}")
    return value


def token_count(name: str, tokens: int, ranks: int) -> None:
    if tokens * ranks > limits.MAX_ROWS:
        raise ValueError(f"{name} has {tokens} tokens; among {ranks} ranks the most is {limits.MAX_ROWS // ranks}")


def topk_idx(value: object, tokens: int | str, device: torch.device | None = None) -> torch.Tensor:
    return columns("topk_idx", tensor("topk_idx", value, (tokens, "top-k"), INDEX_TYPES, device), limits.MAX_TOPK)


def expert_count(name: str, value: object, ranks: int) -> int:
    experts = integer(name, value, 1, ranks * limits.MAX_LOCAL_EXPERTS)
    if experts % ranks:
        raise ValueError(f"{name} is {experts}; it must be a multiple of the number of ranks, {ranks}")
    return experts


def optional_target(name: str, value: object, length: int, dtype: torch.dtype, device: torch.device) -> None:
    """Checks an optional vector that the call writes to. It must be contiguous, as a copy would lose the writes."""
    if value is not None and not (vector := tensor(name, value, (length,), (dtype,), device)).is_contiguous():
        raise ValueError(f"{name} has strides {vector.stride()}; it must be contiguous")
