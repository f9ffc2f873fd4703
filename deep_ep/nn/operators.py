"""Expanded dispatch and combine as torch operators. Each is the other's gradient.

They take a layer, and the handle of a dispatch, as keys from `registry.py`.

Every rank must make all four calls, though only some ranks may need a call's results. Three things ensure that:

- A dispatch has an input that always requires a gradient, the anchor, and its backward pass always communicates.
- A dispatch's key is differentiable, with a gradient of zero. That ties a combine to its dispatch in the autograd
  graph, even on a rank that received no token and whose experts added nothing to the graph.
- The compiler is told that operators have side effects, so it neither drops nor reorders them: see `compiled.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deep_ep._common import torch_private
from deep_ep._common.signature import Operation
from deep_ep._plan.layer import Batch
from deep_ep.elastic.handle import EPHandle, route_in
from deep_ep.fp8 import dequantize_fp8, quantize_fp8
from deep_ep.nn import registry
from deep_ep.nn.faults import Faults


def send_tokens(
    x: Tensor, indices: Tensor, weights: Tensor, layer_key: Tensor, experts: int, sms: int, max_rows: int
) -> tuple[Tensor, registry.Received]:
    """Returns the counts, and what was received. In all operators, a `max_rows` of 0 means no bound."""
    layer = registry.layers[layer_key]
    if layer.before_dispatch is not None:
        layer.before_dispatch()
    connection, buffer, is_spoiled = layer.connection, layer.connection.buffer, None
    if connection.faults is not None:
        connection.faults.raise_before_call(layer.number)
    calls = buffer._layer_calls(layer.number, sms)
    batch = Batch(quantize_fp8(x) if layer.use_fp8_dispatch else x, indices, weights, experts)
    name = Operation.EXPANDED_DISPATCH if experts == layer.num_experts else Operation.BALANCED_DISPATCH
    if max_rows:
        if connection.faults is None or connection.faults.device != x.device:
            connection.faults = Faults(buffer.group_size, x.device)
        out, route, faults = calls.bounded_dispatch(batch, name, max_rows)
        connection.faults.add(faults, layer.number, layer.dispatcher)
        counts, is_spoiled = route.counts.long(), faults.any()
    else:
        out, route = calls.dispatch(batch, name)
        counts = torch.tensor(route.per_expert, device="cpu")
    connection.calls += 1
    rows = out.rows if out.scales is None else dequantize_fp8(out.rows, out.scales, x.dtype)
    assert out.weights is not None
    handle = EPHandle(calls.endpoint.id, route, experts, calls.when.num_sms)
    sent = registry.Dispatch(connection, buffer, calls, handle, is_spoiled)
    return counts, registry.Received(rows, out.weights, sent)


def key_for(sent: registry.Dispatch) -> Tensor:
    sent.keep_for_backward(key := registry.dispatches.add(sent))
    return key


def fake_key() -> Tensor:
    return torch.empty((), dtype=torch.float64, device="cpu")


def fake_counts(x: Tensor, local_experts: int, max_rows: int) -> Tensor:
    return torch.empty(local_experts, dtype=torch.int64, device=x.device if max_rows else "cpu")


@torch.library.custom_op("deep_ep::dispatch", mutates_args=())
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
    """Returns the rows, their weights, the counts, and the key. `divisor` is that of the combine."""
    counts, (rows, row_weights, sent) = send_tokens(x, indices, weights, layer_key, experts, sms, max_rows)
    return rows, row_weights, counts, key_for(sent)


@dispatch.register_fake
def _(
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
    rows = max_rows or torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(rows, x.size(1)), weights.new_empty(rows), fake_counts(x, local_experts, max_rows), fake_key()


@torch.library.custom_op("deep_ep::combine", mutates_args=())
def combine(rows: Tensor, key: Tensor, weights: Tensor | None, tokens: int, divisor: int) -> Tensor:
    """The backward pass divides the gradient by `divisor`, and that of the dispatch multiplies it again.

    So only what lies between the two, the experts, gets a smaller gradient. Both work on tokens, which are fewer than
    rows.
    """
    sent = registry.dispatches[key]
    sent.keep_for_backward(key)
    return sum_rows(rows, weights, sent)


def sum_rows(rows: Tensor, weights: Tensor | None, sent: registry.Dispatch) -> Tensor:
    check_row_count(len(rows), sent.handle.num_expanded_tokens)
    result = sent.calls.combine(rows, route_in(sent.handle), weights)
    sent.connection.calls += 1
    return sent.spoil(result)


@combine.register_fake
def _(rows: Tensor, key: Tensor, weights: Tensor | None, tokens: int, divisor: int) -> Tensor:
    return rows.new_empty(tokens, rows.size(1))


def check_row_count(returned: int, given: int) -> None:
    if returned != given:
        raise ValueError(f"the experts returned {returned} rows; they must return the {given} that they got")


@torch.library.custom_op("deep_ep::dispatch_backward", mutates_args=())
def dispatch_backward(rows: Tensor, weights: Tensor, key: Tensor, tokens: int, topk: int) -> tuple[Tensor, Tensor]:
    sent = registry.dispatches[key]
    x, token_weights, _ = sent.buffer.combine(rows, sent.handle, weights, num_sms=sent.handle.num_sms)
    assert token_weights is not None
    sent.connection.calls += 1
    sent.end_backward()
    return sent.spoil(x), sent.spoil(token_weights)


@dispatch_backward.register_fake
def _(rows: Tensor, weights: Tensor, key: Tensor, tokens: int, topk: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty(tokens, rows.size(1)), weights.new_empty(tokens, topk)


@torch.library.custom_op("deep_ep::combine_backward", mutates_args=())
def combine_backward(
    x: Tensor, key: Tensor, count: int, rows: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the `count` rows and of their weights. The second means nothing without weights."""
    sent = registry.dispatches[key]
    result = sent.buffer.dispatch(x, handle=sent.handle, num_sms=sent.handle.num_sms, do_expand=True)[0]
    assert isinstance(result, Tensor)
    sent.connection.calls += 1
    if rows is None or weights is None:
        return result, x.new_empty(count, dtype=torch.float32)
    return result, sent.calls.weigh(result, rows, weights)


@combine_backward.register_fake
def _(x: Tensor, key: Tensor, count: int, rows: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(count, x.size(1)), x.new_empty(count, dtype=torch.float32)


def remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[-1])
    ctx.tokens, ctx.topk = inputs[1].shape
    ctx.divisor, ctx.other_inputs = inputs[3], len(inputs) - 2


def differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, token_weights = dispatch_backward(rows, weights, *ctx.saved_tensors, ctx.tokens, ctx.topk)
    if ctx.divisor != 1:
        x, token_weights = x * ctx.divisor, token_weights * ctx.divisor
    return x, token_weights, *[None] * ctx.other_inputs


def remember_combine(ctx: Any, inputs: tuple[Any, ...], key: Tensor) -> None:
    # Recomputation stops at the last tensor that was saved. Saving the key here takes every rank as far as the combine,
    # whatever its experts saved.
    rows, _, weights, _, ctx.divisor = inputs
    ctx.save_for_backward(key, None if weights is None else rows, weights)
    ctx.rows = rows.size(0)


def differentiate_combine(ctx: Any, x: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None]:
    key, rows, weights = ctx.saved_tensors
    of_rows, of_weights = combine_backward(x if ctx.divisor == 1 else x / ctx.divisor, key, ctx.rows, rows, weights)
    return of_rows, torch.zeros_like(key), None if weights is None else of_weights, None, None


dispatch.register_autograd(differentiate_dispatch, setup_context=remember_dispatch)
combine.register_autograd(
    differentiate_combine, setup_context=lambda ctx, inputs, output: remember_combine(ctx, inputs, inputs[1])
)
for operator_name in ("combine", "dispatch_backward", "combine_backward"):
    torch_private.keep_in_order_when_compiled(getattr(torch.ops.deep_ep, operator_name).default)
