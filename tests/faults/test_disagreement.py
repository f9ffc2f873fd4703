"""Ranks that do not agree get an error naming both values, and never each other's data."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import DeepEPError, ExpertIdError, MismatchError
from tests.cases import Case, Inputs, combine, dispatch, round_trip
from tests.pool import MIB, on_ranks
from tests.refusals import both


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"hidden": 144}, f"hidden is ({both(136, 144)})"),
        ({"local_experts": 5}, f"num_experts is ({both('{ours}', '{theirs}')})"),
        ({"topk": 3}, f"topk is ({both(4, 3)})"),
        ({"dtype": torch.float16}, f"dtype is ({both('torch.bfloat16', 'torch.float16')})"),
    ],
    ids=["hidden", "experts", "topk", "dtype"],
)
@on_ranks(3)
def test_different_sizes(rank, change, pattern):
    buffer, case = rank.buffer(), replace(Case(), **change) if rank.index == 2 else Case()
    for _ in range(2):
        with pytest.raises(MismatchError, match=pattern.format(ours=4 * rank.size, theirs=5 * rank.size)):
            buffer.dispatch(**Inputs(rank, case).dispatch_arguments())
    round_trip(rank, rank.buffer())


@on_ranks(2)
def test_different_calls(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    handle = dispatch(buffer, inputs)
    with pytest.raises(MismatchError, match=r"rank 0 called combine") as caught:
        dispatch(buffer, inputs) if rank.index else combine(buffer, inputs, handle)
    assert f"rank {rank.index or 1} called dispatch" in str(caught.value)


@on_ranks(2)
def test_different_handles(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    handles = [dispatch(buffer, inputs) for _ in range(2)]
    with pytest.raises(MismatchError, match="different dispatches"):
        combine(buffer, inputs, handles[rank.index > 0])


@on_ranks(3)
def test_too_few_worst_tokens(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case(tokens=10, routing="one_rank"))
    last, rows = rank.size - 1, 10 * rank.size
    own = f"{rows} rows to rank {last}, whose num_worst_tokens is only {rows - 1}"
    with pytest.raises(DeepEPError, match=own if rank.index == last else f"rank {last}.*num_worst_tokens"):
        dispatch(buffer, inputs, num_worst_tokens=rows - 1)


@on_ranks(3)
def test_different_constructor_arguments(rank):
    with pytest.raises(MismatchError, match=f"num_nvl_bytes: it is {MIB} on rank 0 and {2 * MIB} on rank 2"):
        rank.buffer(2 * MIB if rank.index == 2 else MIB)
    with pytest.raises(MismatchError, match="backend: it is auto on rank 0 and collective on rank 1"):
        rank.buffer(backend="collective" if rank.index else "auto")
    with (
        mock.patch.dict(os.environ, DEEP_EP_RANKS_PER_NODE=str(1 + rank.index)),
        pytest.raises(MismatchError, match="DEEP_EP_RANKS_PER_NODE: it is 1 on rank 0 and 2 on rank 1"),
    ):
        rank.buffer()
    with (
        mock.patch("deep_ep._bootstrap.topology.__version__", f"1.{rank.index}"),
        pytest.raises(MismatchError, match="version"),
    ):
        rank.buffer()
    round_trip(rank, rank.buffer())


@on_ranks(2)
def test_choice_of_backend(rank):
    with mock.patch.dict(os.environ, DEEP_EP_BACKEND="collective"):
        assert deep_ep.Buffer(rank.group).backend == "collective"
    with mock.patch("torch.cuda.is_available", lambda: False):
        assert rank.buffer(backend="auto").backend == "collective"
        with pytest.raises(DeepEPError, match="rank 0 has no NVIDIA GPU"):
            rank.buffer(backend="cuda")


@pytest.mark.parametrize("expert", ["one_too_many", -2, 2**40])
@on_ranks(2)
def test_a_bad_expert_id_raises_on_its_own_rank(rank, expert):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    expert = inputs.experts if expert == "one_too_many" else expert
    arguments = inputs.dispatch_arguments()
    pattern = f"expert id {expert} for token 5; allowed are 0 to {inputs.experts - 1}"
    inputs.indices[0][5, 1] = expert
    if rank.index == 0:
        with pytest.raises(ExpertIdError, match=pattern):
            buffer.get_dispatch_layout(inputs.indices[0], inputs.experts)
            buffer.check()
        with pytest.raises(ExpertIdError, match=pattern):
            buffer.dispatch(**arguments)
    else:
        inputs.check_dispatched(buffer.dispatch(**arguments))  # It arrives as -1.
    round_trip(rank, buffer)


@on_ranks(2)
def test_a_rank_with_a_bad_expert_id_can_go_on_with_its_peers(rank):
    buffer, inputs = rank.buffer(), Inputs(rank, Case())
    inputs.indices[0][5, 1] = -1
    arguments = inputs.dispatch_arguments()
    if rank.index == 0:
        bad = arguments["topk_idx"].clone()
        bad[5, 1] = -2
        with pytest.raises(ExpertIdError) as caught:
            buffer.dispatch(**arguments | {"topk_idx": bad}, async_finish=True)
        result = caught.value.result
    else:
        result = buffer.dispatch(**arguments)
    inputs.check_dispatched(result)
    combine(buffer, inputs, result[4])
