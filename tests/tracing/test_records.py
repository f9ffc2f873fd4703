"""What a rank writes about its calls, and when."""

import functools
import gc
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch

import deep_ep
from deep_ep._backends.native import loader
from deep_ep._common.signature import Operation
from deep_ep._runtime.lifetime import BackendOwner
from deep_ep.tracing import format, ring
from deep_ep.tracing.writer import Writer
from tests import elastic_cases, oracle
from tests.cases import Case, Inputs, combine, dispatch, round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.pool import MIB, on_kernels, on_ranks


def own_files(rank, folder):
    paths = [path for path in folder.iterdir() if path.name.startswith(f"rank{torch.distributed.get_rank()}-")]
    return [format.read_contents(path) for path in sorted(paths, key=lambda path: format.read_header(path).created)]


def own_calls(rank, folder):
    """Returns this rank's call records, in the order that the calls were made.

    Buffers that other tests have left behind have empty files.
    """
    ((calls, closed, stalled, flaws, _),) = (each for each in own_files(rank, folder) if len(each.calls))
    assert closed and not stalled and not flaws
    return calls[np.where(calls["start_ns"] > 0, calls["start_ns"], 2**62).min(1).argsort()]


def eventually(condition):
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def check_call(call, operation, tokens, rows, row_bytes, per_expert=()):
    assert (call["operation"], call["tokens"], call["failed"]) == (operation, tokens, 0)
    assert (call["peers"]["rows"].tolist(), call["row_bytes"]) == ([int(each) for each in rows], row_bytes)
    assert (call["experts"], call["expert_rows"]) == (len(per_expert), sum(per_expert))
    assert not per_expert or call["busiest_rows"] == per_expert[call["busiest_expert"]] == max(per_expert)
    times = np.stack([call["start_ns"], call["end_ns"]], 1).ravel()
    assert times[-1] > times[-2] > 0 and (np.diff(times) >= 0).all()
    assert (call["waited_ns"] <= call["end_ns"] - call["start_ns"]).all()


@on_ranks(3)
def test_every_field_of_every_call(rank, tmp_path):
    me, case = (
        rank.index,
        Case(tokens=(37, 40, 3), hidden=512, routing="sparse", dtype=torch.float8_e4m3fn, scale_columns=4),
    )
    buffer, inputs, step = make_buffer(rank, num_nvl_bytes=MIB), Inputs(rank, case), Step(rank)
    step.run(buffer)  # Before and after the block, nothing is recorded.
    with deep_ep.trace(tmp_path, label="a label"):
        handle = dispatch(buffer, inputs)
        buffer.dispatch(inputs.x, handle)
        combine(buffer, inputs, handle)
        step.run(buffer)
    step.run(buffer)

    def per_expert(each):
        return sum(per_expert for _, per_expert, _ in each.layouts)[4 * me :][:4].tolist()

    calls, tokens = own_calls(rank, tmp_path), inputs.tokens_of(me)
    assert len(calls) == 5
    check_call(calls[0], Operation.DISPATCH, tokens, inputs.layouts[me][0], 512 + 16, per_expert(inputs))
    check_call(calls[1], Operation.CACHED_DISPATCH, tokens, inputs.layouts[me][0], 512 + 16)
    check_call(calls[2], Operation.COMBINE, tokens, [per_rank[me] for per_rank, _, _ in inputs.layouts], 1024)
    check_call(calls[3], Operation.LOW_LATENCY_DISPATCH, tokens, step.layouts[me][0], 512 + 16, per_expert(step))
    check_call(calls[4], Operation.LOW_LATENCY_COMBINE, tokens, [(i // 4 == me).sum() for i in step.indices], 1024)
    assert calls["sequence"].tolist() == ([1, 3, 4, 3, 4] if rank.on_kernels else [1, 2, 3, 3, 4])


@pytest.mark.parametrize("multiple", [True, False], ids=["summed", "every_row"])
@on_ranks(3)
def test_elastic_calls(rank, tmp_path, multiple):
    with mock.patch.dict(os.environ, DEEP_EP_TRACE=f" {tmp_path}/new/folder "):
        buffer = elastic_cases.make_buffer(rank, allow_multiple_reduction=multiple)
    batch = elastic_cases.Batch(rank, do_expand=True, expert_alignment=8)
    batch.run(buffer)
    buffer.barrier()
    buffer.destroy()
    calls = own_calls(rank, tmp_path / "new/folder")
    names = [str(Operation(operation)) for operation in calls["operation"]]
    assert names == ["expanded dispatch", "cached expanded dispatch", "expanded combine", "barrier"]
    check_call(
        calls[0], Operation.EXPANDED_DISPATCH, 37, batch.layouts[rank.index][0], 272, batch.expansion[2].tolist()
    )
    ours = [indices // 4 == rank.index for indices in batch.indices]
    check_call(calls[2], Operation.EXPANDED_COMBINE, 37, [(i.any(1) if multiple else i).sum() for i in ours], 272)


@pytest.mark.parametrize("low_latency", [False, True])
@on_ranks(3)
def test_a_wait_is_put_down_to_the_late_rank(rank, low_latency, tmp_path):
    buffer, step = make_buffer(rank, num_nvl_bytes=MIB), Step(rank)
    arguments = step.dispatch_arguments() if low_latency else Inputs(rank, Case()).dispatch_arguments()
    call = functools.partial(buffer.low_latency_dispatch if low_latency else buffer.dispatch, **arguments)
    call()
    with deep_ep.trace(tmp_path):
        rank.barrier()
        time.sleep(0.6 * (rank.index == 1))
        call()
    (record,) = own_calls(rank, tmp_path)
    waits = record["peers"]["waited_ns"] / 1e9
    assert np.flatnonzero(waits > 0.3).tolist() == [1] * (rank.index != 1) and waits.max() < 1.5
    assert record["waited_ns"].sum() / 1e9 == pytest.approx(waits.max(), abs=0.2)


@on_ranks(2)
def test_files_are_written_at_intervals_on_an_error_and_when_dropped(rank, tmp_path):
    round_trip(rank, rank.buffer())
    rank.barrier()
    with mock.patch.dict(os.environ, DEEP_EP_TRACE=str(tmp_path)):
        buffer, inputs = rank.buffer(timeout=1), Inputs(rank, Case())
    dispatch(buffer, inputs)
    eventually(lambda: own_files(rank, tmp_path)[0].calls["end_ns"].any())
    assert not own_files(rank, tmp_path)[0].closed

    if rank.index == 0:
        with mock.patch("deep_ep.tracing.writer.INTERVAL", 2):
            time.sleep(0.3)
            with pytest.raises(deep_ep.PeerTimeoutError):
                dispatch(buffer, inputs)
            assert len(own_files(rank, tmp_path)[0].calls) == 2
    rank.barrier()
    if rank.on_kernels:
        torch.cuda.synchronize()  # A buffer whose failed kernel is still running would be freed only later.
    del buffer
    gc.collect()
    eventually(lambda: own_files(rank, tmp_path)[0].closed)
    assert own_files(rank, tmp_path)[0].calls["failed"].tolist() == [[0, 1], [0]][rank.index > 0]


@pytest.mark.parametrize("is_freed", [True, False])
@on_ranks(2)
def test_the_end_of_a_block_closes_the_files_of_dropped_buffers(rank, is_freed, tmp_path):
    """A buffer that is dropped while its stream is busy is freed only later."""
    with mock.patch.object(BackendOwner, "is_idle", lambda owner: is_freed), deep_ep.trace(tmp_path):
        round_trip(rank, rank.buffer())
        gc.collect()
    assert len(own_calls(rank, tmp_path)) >= 2  # That also checks that the file is closed.


@on_kernels
@on_ranks(2)
def test_every_replay_of_a_graph_is_recorded(rank, tmp_path):
    buffer, step = make_buffer(rank), Step(rank)
    step.run(buffer)
    sent, back, graph = step.dispatch_arguments(), step.combine_arguments(), torch.cuda.CUDAGraph()
    with deep_ep.trace(tmp_path):
        with torch.cuda.graph(graph):
            handle = buffer.low_latency_dispatch(**sent)[2]
            time.sleep(0.3)  # The writer's thread copies meanwhile.
            x = buffer.low_latency_combine(**back, handle=handle)[0]
        for _ in range(5):
            graph.replay()
    step.check_combined(x)
    calls = own_calls(rank, tmp_path)
    assert calls["sequence"].tolist() == list(range(3, 13)) and calls["end_ns"].all()
    assert (calls["peers"]["rows"][::2] == oracle.as_integers(step.layouts[rank.index][0]).cpu().numpy()).all()


@pytest.mark.platforms("collective_cpu", "native")
@on_ranks(1)
def test_nvtx_ranges(rank, tmp_path):
    buffer, nvtx = make_buffer(rank, num_nvl_bytes=MIB), mock.Mock()
    with mock.patch("torch.cuda.nvtx", nvtx), mock.patch("torch.version.cuda", "13"):
        round_trip(rank, buffer)
        assert not nvtx.mock_calls
        with deep_ep.trace(tmp_path):
            round_trip(rank, buffer)
            Step(rank).run(buffer)
    names = [call.args[0] for call in nvtx.range_push.mock_calls]
    assert len(names) == nvtx.range_pop.call_count
    assert {f"deep_ep {mode}{way}" for mode in ("", "low_latency_") for way in ("dispatch", "combine")} < set(names)


@pytest.mark.platforms("collective_cpu")
@on_ranks(1)
def test_settings_that_make_no_sense(rank, tmp_path):
    (tmp_path / "file").write_text("kept")
    for value, message in [("1", "must name a folder"), (f"{tmp_path}/file", "no folder can be made")]:
        with mock.patch.dict(os.environ, DEEP_EP_TRACE=value), pytest.raises(ValueError, match=message):
            rank.buffer()
    for value in ("", "0", "Off"):
        with mock.patch.dict(os.environ, DEEP_EP_TRACE=value):
            assert rank.buffer()._endpoint.backend.writer is None
    with pytest.raises(TypeError, match="folder is None"), deep_ep.trace(None):
        pass
    with pytest.raises(ValueError, match="at most 200 characters"), deep_ep.trace(tmp_path, "x" * 201):
        pass
    assert (tmp_path / "file").read_text() == "kept"


def open_writer(folder, records):
    header = format.Header("group", 1, 0, 2, "collective", 0, 0, "host", "", "now")
    return Writer(folder, header, [records], in_use=lambda: True)


def test_a_full_ring_loses_its_oldest_calls_and_says_so(tmp_path):
    records, calls = ring.TraceRing(2), ring.SLOTS + 100
    writer = open_writer(tmp_path, records)
    with writer._lock:
        for number in range(calls):
            records.append(sequence=number, operation=1)
    writer.flush(close=True)
    contents = format.read_contents(writer.path)
    assert contents.calls["sequence"].tolist() == list(range(102, calls))
    assert contents.flaws == ["102 calls are missing, which came faster than they could be written"]


def test_a_full_disk_ends_the_trace_and_not_the_job(tmp_path):
    records = ring.TraceRing(2)
    writer = open_writer(tmp_path, records)
    with pytest.warns(UserWarning, match="stopped writing .*No space left"):
        with writer._lock, open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), writer._file.fileno())
            records.append(sequence=1, operation=1)
        writer.flush()


@pytest.mark.parametrize("ranks", [1, 32])
def test_python_and_the_kernels_agree_on_the_layout(ranks):
    assert loader.core().trace_layout(ranks) == (ring.HEAD_BYTES, ring.record_type(ranks).itemsize, ring.SLOTS)
