"""Expanded dispatch and combine as torch operators. Each is the other's gradient.

An operator can take only tensors and numbers. So a buffer is passed as its number in `buffers`, and a handle as a key:
a CPU scalar that holds the handle's number in `_handles`. The handle is kept for as long as the key's memory lives.

The key is also differentiable, with a gradient of zero. That ties a combine to its dispatch in the autograd graph. So a
rank runs the backward pass of both, as its peers expect, even if it received no token and its experts added nothing to
the graph.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from deep_ep._common import limits
from deep_ep.elastic import ElasticBuffer, EPHandle
from deep_ep.errors import DeepEPError

buffers: dict[int, ElasticBuffer] = {}
_handles: dict[int, tuple[ElasticBuffer, EPHandle]] = {}
_numbers = itertools.count()


def _buffer(number: int) -> ElasticBuffer:
    if number not in buffers:
        raise DeepEPError("this Dispatcher was made in another process; make the layer anew, and load its state_dict")
    return buffers[number]


def _open(key: Tensor) -> tuple[ElasticBuffer, EPHandle]:
    """Returns the buffer and the handle that a key stands for."""
    return _handles[int(key)]


@torch.library.custom_op("deep_ep::dispatch", mutates_args=())
def dispatch(
    x: Tensor, indices: Tensor, weights: Tensor, anchor: Tensor, buffer: int, experts: int, local_experts: int, sms: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows, their weights, the counts on the CPU, and the key. `anchor` gives the key a gradient."""
    elastic = _buffer(buffer)
    # All ranks must pass the same `num_max_tokens_per_rank`, so pass a fixed, very large one. That costs no memory,
    # because the host waits for the real number of rows.
    bound = limits.MAX_ROWS // limits.MAX_TOPK // elastic.group_size
    rows, _, row_weights, handle, _ = elastic.dispatch(
        x, indices, weights, None, experts, bound, num_sms=sms, do_expand=True
    )
    assert isinstance(rows, Tensor) and row_weights is not None

    key = torch.tensor(number := next(_numbers), dtype=torch.float64, device="cpu")
    _handles[number] = elastic, handle
    weakref.finalize(key.untyped_storage(), _handles.pop, number)
    return rows, row_weights, torch.tensor(handle.num_recv_tokens_per_expert_list, device="cpu"), key


@dispatch.register_fake
def _(
    x: Tensor, indices: Tensor, weights: Tensor, anchor: Tensor, buffer: int, experts: int, local_experts: int, sms: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    counts, key = (
        torch.empty(local_experts, dtype=torch.int64, device="cpu"),
        torch.empty((), dtype=torch.float64, device="cpu"),
    )
    return x.new_empty(rows, x.size(1)), weights.new_empty(rows), counts, key


@torch.library.custom_op("deep_ep::combine", mutates_args=())
def combine(rows: Tensor, key: Tensor, tokens: int) -> Tensor:
    elastic, handle = _open(key)
    if len(rows) != handle.num_expanded_tokens:
        raise ValueError(
            f"the experts returned {len(rows)} rows; they must return the {handle.num_expanded_tokens} that they got"
        )
    return elastic.combine(rows, handle, num_sms=handle.num_sms)[0]


@combine.register_fake
def _(rows: Tensor, key: Tensor, tokens: int) -> Tensor:
    return rows.new_empty(tokens, rows.size(1))


@torch.library.custom_op("deep_ep::dispatch_backward", mutates_args=())
def dispatch_backward(rows: Tensor, weights: Tensor, key: Tensor, tokens: int, topk: int) -> tuple[Tensor, Tensor]:
    elastic, handle = _open(key)
    x, token_weights, _ = elastic.combine(rows, handle, weights, num_sms=handle.num_sms)
    assert token_weights is not None
    return x, token_weights


@dispatch_backward.register_fake
def _(rows: Tensor, weights: Tensor, key: Tensor, tokens: int, topk: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty(tokens, rows.size(1)), weights.new_empty(tokens, topk)


@torch.library.custom_op("deep_ep::combine_backward", mutates_args=())
def combine_backward(x: Tensor, key: Tensor, rows: int) -> Tensor:
    elastic, handle = _open(key)
    result = elastic.dispatch(x, handle=handle, num_sms=handle.num_sms, do_expand=True)[0]
    assert isinstance(result, Tensor)
    return result


@combine_backward.register_fake
def _(x: Tensor, key: Tensor, rows: int) -> Tensor:
    return x.new_empty(rows, x.size(1))


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[-1])
    ctx.tokens, ctx.topk = inputs[1].shape


def _differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x = token_weights = None
    if ctx.needs_input_grad[0] or ctx.needs_input_grad[2]:
        x, token_weights = dispatch_backward(rows, weights, *ctx.saved_tensors, ctx.tokens, ctx.topk)
    return x, None, token_weights, None, None, None, None, None


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows = inputs[0].size(0)


def _differentiate_combine(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, None]:
    (key,) = ctx.saved_tensors
    return combine_backward(x, key, ctx.rows), torch.zeros_like(key), None


dispatch.register_autograd(_differentiate_dispatch, setup_context=_remember_dispatch)
combine.register_autograd(_differentiate_combine, setup_context=_remember_combine)
