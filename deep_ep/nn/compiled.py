"""Dispatch and combine as `torch.compile` sees them.

Each rank compiles its own graph, for its own shapes. Left alone, the compiler drops a call whose result is empty or
unused on that rank, and may reorder or repeat calls. It does none of that to an operator with side effects, but torch
has two limits on those:

- Inductor fails if the sizes of their results depend on the data. So a dispatch is three operators: one sends, one
  without side effects says how many rows came, and one returns them.
- They cannot be recomputed. So inside `torch.utils.checkpoint` the operators that communicate have no side effects,
  and their results go to one that has.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_ep._common import torch_private
from deep_ep.nn import operators, registry


def dispatch(
    x: Tensor,
    weights: Tensor,
    anchor: Tensor,
    divisor: int,
    indices: Tensor,
    layer_key: Tensor,
    experts: int,
    local_experts: int,
    sms: int,
    max_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not torch_private.COMPILES_SIDE_EFFECTS or torch_private.may_be_compiling_a_checkpoint():
        results = operators.dispatch(
            x, weights, anchor, divisor, indices, layer_key, experts, local_experts, sms, max_rows
        )
        keep(results[-1].detach())
        return results
    counts, received = send(x.detach(), indices, weights.detach(), layer_key, experts, local_experts, sms, max_rows)
    rows, row_weights, key = take_rows(x, weights, anchor, divisor, received, max_rows or row_count(received).size(0))
    return rows, row_weights, counts, key


def combine(rows: Tensor, key: Tensor, weights: Tensor | None, tokens: int, divisor: int) -> Tensor:
    if torch_private.may_be_compiling_a_checkpoint():
        result, new_key = recomputable_combine(rows, key, weights, tokens, divisor)
        keep(new_key.detach())
        return result
    return operators.combine(rows, key, weights, tokens, divisor)


@torch.library.custom_op("deep_ep::send", mutates_args=())
def send(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    layer_key: Tensor,
    experts: int,
    local_experts: int,
    sms: int,
    max_rows: int,
) -> tuple[Tensor, Tensor]:
    """Returns the counts, and a key for what was received."""
    counts, received = operators.send_tokens(x, indices, weights, layer_key, experts, sms, max_rows)
    return counts, registry.received.add([received])


@send.register_fake
def _(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    layer_key: Tensor,
    experts: int,
    local_experts: int,
    sms: int,
    max_rows: int,
) -> tuple[Tensor, Tensor]:
    return operators.fake_counts(x, local_experts, max_rows), operators.fake_key()


@torch.library.custom_op("deep_ep::row_count", mutates_args=())
def row_count(received: Tensor) -> Tensor:
    """Returns a tensor whose length is the number of rows. Its values mean nothing."""
    return torch.empty(len(registry.received[received][0].rows), dtype=torch.uint8, device="cpu")


@row_count.register_fake
def _(received: Tensor) -> Tensor:
    return torch.empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8, device="cpu")


@torch.library.custom_op("deep_ep::take_rows", mutates_args=())
def take_rows(
    x: Tensor, weights: Tensor, anchor: Tensor, divisor: int, received: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows, their weights and the dispatch's key. The first four arguments are for the backward pass."""
    taken = registry.received[received].pop()
    return taken.rows, taken.weights, operators.key_for(taken.dispatch)


@take_rows.register_fake
def _(
    x: Tensor, weights: Tensor, anchor: Tensor, divisor: int, received: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(rows, x.size(1)), weights.new_empty(rows), operators.fake_key()


@torch.library.custom_op("deep_ep::recomputable_combine", mutates_args=())
def recomputable_combine(
    rows: Tensor, key: Tensor, weights: Tensor | None, tokens: int, divisor: int
) -> tuple[Tensor, Tensor]:
    """Also returns a new key, for the backward pass. So every rank recomputes it, whether it needs the sum or not."""
    sent = registry.dispatches[key]
    return operators.sum_rows(rows, weights, sent), operators.key_for(sent)


@recomputable_combine.register_fake
def _(rows: Tensor, key: Tensor, weights: Tensor | None, tokens: int, divisor: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty(tokens, rows.size(1)), operators.fake_key()


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    operators.remember_combine(ctx, inputs, output[1])


@torch.library.custom_op("deep_ep::keep", mutates_args=())
def keep(key: Tensor) -> Tensor:
    """Makes the compiler keep the operator that returned `key`. The result means nothing."""
    return torch.empty_like(key)


keep.register_fake(lambda key: torch.empty_like(key))
take_rows.register_autograd(operators.differentiate_dispatch, setup_context=operators.remember_dispatch)
recomputable_combine.register_autograd(operators.differentiate_combine, setup_context=_remember_combine)
for operator_name in ("send", "take_rows", "keep"):
    torch_private.keep_in_order_when_compiled(getattr(torch.ops.deep_ep, operator_name).default)
