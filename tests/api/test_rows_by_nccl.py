"""On a group with gloo and NCCL, `collective` sends normal mode's rows by NCCL. gloo can stand in for it on the CPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep._backends import nccl
from tests import elastic_cases
from tests.cases import Case, Combination, Inputs, dispatch, round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.oracle import assert_identical
from tests.pool import MIB, Platform

CPU = Platform("collective", "cpu")
BOTH = "cpu:gloo,cuda:nccl"


def bytes_by_nccl(call):
    with mock.patch.object(nccl, "exchange", wraps=nccl.exchange) as exchange:
        call()
    return sum(
        tensor.nbytes for each in exchange.call_args_list for tensors in each.args[1].values() for tensor in tensors
    )


def each_mode(rank, gpus, by_nccl):
    with mock.patch.object(nccl, "gpu_id", return_value=gpus[rank.index]):
        buffer, case = make_buffer(rank, num_nvl_bytes=16 << 10), Case(tokens=(90, 0, 7), routing="sparse")
        round_trip(rank, buffer, case)
        inputs = Inputs(rank, case)
        handle, membership = dispatch(buffer, inputs), inputs.memberships[rank.index]
        remote_rows = int(membership.sum() - membership[:, rank.index].sum())
        expected = by_nccl * remote_rows * case.hidden * inputs.x.itemsize
        assert bytes_by_nccl(lambda: buffer.dispatch(inputs.x, handle)) == expected
        assert bytes_by_nccl(lambda: Step(rank).run(buffer)) == 0
        for expand in (False, True):
            elastic_cases.Batch(rank, case, do_expand=expand).run(elastic_cases.make_buffer(rank))


@pytest.mark.parametrize(
    ("gpus", "by_nccl"),
    [((1, 2, 3), True), ((1, 0, 3), False), ((1, 2, 1), False)],
    ids=["a_gpu_each", "one_on_the_cpu", "a_shared_gpu"],
)
def test_rows_go_by_nccl_if_each_rank_has_its_own_gpu(pool, gpus, by_nccl):
    pool.run(each_mode, (2, 3, 5), CPU, gpus=gpus, by_nccl=by_nccl)


def first_call_without_rows(rank):
    with mock.patch.object(nccl, "gpu_id", return_value=1 + rank.index):
        buffer = rank.buffer()
        return [bytes_by_nccl(lambda: round_trip(rank, buffer, Case(tokens=0))) for _ in range(2)]


def test_every_rank_takes_part_in_the_first_batch(pool):
    assert pool.run(first_call_without_rows, 3, CPU) == [[1, 0]] * 3


@pytest.mark.parametrize(
    ("backends", "has_ids"), [("cuda:nccl", True), (BOTH, True), ("cpu:gloo,cuda:gloo", False), (TypeError, False)]
)
def test_a_gpu_has_an_id_only_on_a_group_with_nccl(backends, has_ids):
    with (
        mock.patch.object(dist, "get_backend_config", side_effect=[backends] * 2),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: mock.Mock(uuid=device.index)),
    ):
        cpu, *gpus = (nccl.gpu_id(None, torch.device(name)) for name in ("cpu", "cuda:0", "cuda:1"))
    assert cpu == 0
    assert len(set(gpus) - {0}) == 2 * has_ids


def calls_with_a_handle(rank):
    # The pool tells NCCL that ranks on one GPU are on different hosts.
    with mock.patch.object(nccl, "gpu_id", return_value=1 + rank.index):
        buffer, inputs = rank.buffer(MIB), Inputs(rank, Case(tokens=(900, 0, 70), hidden=1024))
        rows, _, _, _, handle, _ = there = buffer.dispatch(**inputs.dispatch_arguments())
        inputs.check_dispatched(there)
        back = Combination(inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            again, combined = buffer.dispatch(inputs.x, handle), buffer.combine(**back.arguments, handle=handle)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_identical(again[0], rows)
    back.check(combined)


@pytest.mark.gpu
def test_calls_with_a_handle_never_wait_for_the_gpu(pool):
    pool.run(calls_with_a_handle, 3, Platform("collective", "cuda", group_backend=BOTH))


@pytest.mark.gpu
def test_every_mode_on_real_nccl(pool):
    pool.run(each_mode, 3, Platform("collective", "cuda", group_backend=BOTH), gpus=(1, 2, 3), by_nccl=True)


def both_modes(rank):
    buffer = make_buffer(rank, num_nvl_bytes=16 << 10)
    round_trip(rank, buffer, Case(tokens=(90, 0, 7), routing="sparse"))
    Step(rank).run(buffer)


@pytest.mark.gpu
def test_a_group_with_only_nccl(pool):
    pool.run(both_modes, 3, Platform("collective", "cuda", group_backend="nccl"))
