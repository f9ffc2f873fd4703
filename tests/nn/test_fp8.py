"""With `use_fp8_dispatch`, the experts get rounded rows, and only the first of a step's four calls is in FP8."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deep_ep
from deep_ep.nn import Dispatcher, ExpertParallel
from deep_ep.tracing.format import read_contents
from tests.nn import models
from tests.nn.models import EXPERTS
from tests.pool import on_ranks, on_up_to_four_ranks

pytestmark = on_up_to_four_ranks
HIDDEN = 256


def batch(rank, source, dtype, tokens=6):
    """The tokens differ in size by powers of ten, and so do the two groups of 128 channels."""
    x = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(source), device="cpu")
    x *= 10.0 ** (torch.arange(tokens)[:, None] % 3 - torch.arange(HIDDEN) // 128)
    return x.to(rank.device, dtype), *models.routed_batch(rank, source, tokens)[1:]


def rounded(x):
    groups = x.float().unflatten(1, (2, 128))
    largest = groups.abs().amax(2, keepdim=True)
    values = (groups * (torch.full_like(largest, 448) / largest)).to(torch.float8_e4m3fn)
    return (values.float() * (largest * (1 / 448))).flatten(1).to(x.dtype)


def new_layer(rank, **options):
    """Expert e multiplies its rows by 2 to the power of e, which is exact."""
    factors = 2.0 ** torch.tensor(models.numbers_on(rank.group), device=rank.device)
    return ExpertParallel(
        lambda rows, counts: rows * factors.repeat_interleave(counts.to(rank.device)).to(rows.dtype)[:, None],
        EXPERTS,
        rank.group,
        backend=rank.backend,
        **{"use_fp8_dispatch": True} | options,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(2, exactly=True)
def test_the_rows_are_the_rounded_tokens(rank, dtype):
    original = Dispatcher(EXPERTS, rank.group, backend=rank.backend, use_fp8_dispatch=True)
    for sizes in ((6, 9), (0, 4)):
        batches = [batch(rank, source, dtype, tokens) for source, tokens in enumerate(sizes)]
        ours = models.numbers_on(rank.group)
        expected = torch.cat([rounded(x)[(indices == e).any(1)] for e in ours for x, indices, _ in batches])
        for dispatcher in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert dispatcher.use_fp8_dispatch
            torch.testing.assert_close(dispatcher.dispatch(*batches[rank.index]).rows, expected, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["eager", "recomputed", "compiled"])
@on_ranks(2)
def test_gradients_pass_through_the_cast(rank, how):
    layer, (x, indices, weights) = new_layer(rank), batch(rank, rank.index, torch.float32)
    run = {
        "eager": layer,
        "recomputed": lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False),
        "compiled": torch.compile(layer, backend="aot_eager"),
    }[how]
    gradient = torch.rand_like(x) * x.sign()  # The terms of a weight's gradient then do not cancel.
    scale = (weights * 2.0**indices).sum(1, keepdim=True)
    (y := run(x.requires_grad_(), indices, weights.requires_grad_())).backward(gradient)

    seen = rounded(x.detach())
    expected = [seen * scale, gradient * scale, (seen * gradient).sum(1, keepdim=True) * 2.0**indices]
    torch.testing.assert_close([y, x.grad, weights.grad], expected, rtol=1e-4, atol=1e-5)


def bytes_sent_in_each_call(rank, folder, use_fp8_dispatch):
    layer, (x, indices, weights) = (
        new_layer(rank, use_fp8_dispatch=use_fp8_dispatch),
        batch(rank, rank.index, torch.bfloat16),
    )
    with deep_ep.trace(folder := folder / f"{use_fp8_dispatch}{rank.index}"):
        layer(x.requires_grad_(), indices, weights).sum().backward()
    assert x.grad.dtype == torch.bfloat16
    (calls,) = (calls for path in folder.iterdir() if len(calls := read_contents(path).calls))
    return (calls["row_bytes"] * calls["peers"]["rows"][:, 1 - rank.index]).tolist()


def test_only_the_dispatch_sends_fewer_bytes(pool, platform, tmp_path):
    plain, fp8 = (
        pool.run(bytes_sent_in_each_call, 2, platform, folder=tmp_path, use_fp8_dispatch=option)
        for option in (False, True)
    )
    for before, after in zip(plain, fp8, strict=True):
        assert len(before) == 4 and all(before)
        assert after == [before[0] // (2 * HIDDEN) * (HIDDEN + 2 * 4), *before[1:]]


@on_ranks(2)
def test_mistakes(rank):
    with pytest.raises(ValueError, match="hidden size 8; use_fp8_dispatch needs a multiple of 128"):
        new_layer(rank)(*models.routed_batch(rank, rank.index))
    with pytest.raises(deep_ep.MismatchError, match="float8_e4m3fn on rank 0"):
        new_layer(rank, use_fp8_dispatch=rank.index == 0)(*batch(rank, rank.index, torch.bfloat16))
