"""Turns the arguments of normal-mode calls into what backends take, checking them on the way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from deep_ep._backends.normal import Layout, Payload, Route
from deep_ep._common import checks, limits
from deep_ep._common.buffer_id import BufferId
from deep_ep._common.signature import Operation, Signature, column_dtypes_code, dtype_code

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # A tensor, or FP8 values and their scales.

SUMMABLE_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_handle(route: Route, buffer_id: BufferId, device: torch.device) -> None:
    """Raises unless this buffer can use a handle's route for tensors on this device."""
    buffer_id.check_can_use(route.shape.buffer_id)
    if (expected := route.shape.device) != device:
        raise ValueError(f"x is on {device}; it must be on {expected}, like the handle")


def check_room(name: str, size: int, payload: Payload, parts: int, hint: str) -> None:
    """Raises unless a buffer of `size` bytes can dispatch and combine such rows.

    A combine may bring up to `parts` rows for one token. The error calls the size `name`, and recommends the function
    `hint`.
    """
    rows, scales = payload.rows, payload.scales
    needed = limits.min_nvl_bytes(rows.size(1) * rows.element_size(), 0 if scales is None else scales.size(1), parts)
    if size < needed:
        raise ValueError(
            f"{name} is {size}, but this call needs at least {needed} bytes. {hint} gives a size that is also fast"
        )


def check_same_tokens(rows: torch.Tensor, route: Route, name: str = "x") -> None:
    if len(rows) != (tokens := route.shape.tokens):
        raise ValueError(f"{name} has {len(rows)} tokens; it must have {tokens}, as in the handle's dispatch")


def parts_of(value: object) -> tuple[Any, ...]:
    """Returns the items of an argument that is a tensor or a pair of them."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def rows_of(payload: Payload) -> Rows:
    """Returns the rows in the form that callers use: a tensor, or a pair of values and scales."""
    return payload.rows if payload.scales is None else (payload.rows, payload.scales)


def rows_payload(x: object) -> Payload:
    """Checks a dispatch's `x`, which is a tensor or a pair of values and scales, and returns it as a payload."""
    if not isinstance(x, tuple | list):
        return named_payload("x", x)
    if len(x) != 2:
        raise ValueError(f"x has {len(x)} items; it must be a tensor, or a pair of FP8 values and their scales")
    return with_scales(named_payload("x", x[0]), "x[0]", "x[1], the scales,", x[1])


def named_payload(name: str, values: object) -> Payload:
    rows = checks.tensor(name, values, ("tokens", "hidden"))
    checks.hidden_size(name, rows.size(1), rows.element_size())
    return Payload(rows)


def with_scales(payload: Payload, rows_name: str, name: str, scales: object) -> Payload:
    if (rows := payload.rows).element_size() != 1:
        raise TypeError(
            f"{rows_name} has dtype {rows.dtype}; with scales it must be a one-byte type, such as float8_e4m3fn"
        )
    checked = checks.tensor(name, scales, (len(rows), "groups"), (torch.float32, torch.int32), rows.device)
    return payload._replace(scales=checks.columns(name, checked, limits.MAX_SCALE_COLUMNS))


def dispatch_payload(x: object, topk_idx: object, topk_weights: object) -> Payload:
    rows = (payload := rows_payload(x)).rows
    if (topk_idx is None) != (topk_weights is None):
        missing = "topk_idx" if topk_idx is None else "topk_weights"
        raise ValueError(f"{missing} is None; give both topk_idx and topk_weights, or neither")
    if topk_idx is not None:
        indices = checks.topk_idx(topk_idx, len(rows), rows.device)
        weights = checks.tensor("topk_weights", topk_weights, indices.shape, (torch.float32,), rows.device)
        payload = payload._replace(indices=indices, weights=weights)
    return payload


def dispatch_layout(rows: torch.Tensor, ranks: int, per_rank: object, per_expert: object, membership: object) -> Layout:
    checks.token_count("x", len(rows), ranks)
    layout = Layout(
        checks.tensor("num_tokens_per_rank", per_rank, (ranks,), (torch.int32,), rows.device),
        checks.tensor("num_tokens_per_expert", per_expert, ("experts",), (torch.int32,), rows.device),
        checks.tensor("is_token_in_rank", membership, (len(rows), ranks), (torch.bool,), rows.device),
    )
    checks.expert_count("the length of num_tokens_per_expert", len(layout.per_expert), ranks)
    return layout


def combine_payload(rows: torch.Tensor, route: Route, topk_weights: object) -> Payload:
    if len(rows) != route.rows:
        raise ValueError(f"x has {len(rows)} rows; it must have {route.rows}, as the handle's dispatch returned")
    checks.hidden_size("x", rows.size(1), rows.element_size())
    if topk_weights is None:
        return Payload(rows)
    weights = checks.tensor("topk_weights", topk_weights, (route.rows, "top-k"), (torch.float32,), rows.device)
    return Payload(rows, weights=checks.columns("topk_weights", weights, limits.MAX_TOPK))


def biases(bias: object, rows: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    if len(terms := parts_of(bias)) > 2:
        raise ValueError(f"bias has {len(terms)} items; it must be a tensor or a pair")
    shape = (tokens, rows.size(1))
    return [checks.tensor("bias", term, shape, (rows.dtype,), rows.device) for term in terms if term is not None]


def signature(
    operation: Operation, payload: Payload, experts: int = 0, origin: int = 0, index_dtype: torch.dtype | None = None
) -> Signature:
    """`index_dtype` is for indices that travel although they are not in the payload."""
    rows, indices, weights, scales = payload
    return Signature(
        operation,
        hidden=rows.size(1),
        dtype=dtype_code(rows.dtype),
        num_experts=experts,
        topk=0 if weights is None else weights.size(1),
        column_dtypes=column_dtypes_code[
            index_dtype if indices is None else indices.dtype, None if scales is None else scales.dtype
        ],
        scale_columns=0 if scales is None else scales.size(1),
        origin=origin,
    )


def is_aligned(rows: torch.Tensor) -> bool:
    """Whether each row is dense and aligned, as in a slice of a wider matrix."""
    if rows.data_ptr() % limits.ROW_ALIGNMENT or rows.stride(1) != 1:  # Without rows, any strides count as contiguous.
        return False
    return rows.is_contiguous() or not rows.stride(0) * rows.itemsize % limits.ROW_ALIGNMENT


def need_copies(rows: Iterable[torch.Tensor], others: Iterable[torch.Tensor | None]) -> bool:
    """Whether backends cannot take these tensors as they are: `rows` must be aligned, and `others` contiguous."""
    return not all(map(is_aligned, rows)) or not all(each is None or each.is_contiguous() for each in others)


def aligned_rows(rows: torch.Tensor) -> torch.Tensor:
    return rows if is_aligned(rows) else rows.new_empty(rows.shape).copy_(rows.detach())


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def aligned_payload(payload: Payload) -> Payload:
    """Returns the payload with the strides that backends need, copying only the tensors that lack them."""
    rows, indices, weights, scales = payload
    return Payload(aligned_rows(rows), contiguous(indices), contiguous(weights), scales)
