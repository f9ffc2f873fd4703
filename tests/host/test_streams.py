"""Calls are ordered with each other and with the caller's work, and no memory is reused while a kernel needs it."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from deep_ep._common.streams import HeldTensors
from tests.host import mock_torch
from tests.host.mock_gpu import EXPERTS, on_mock_gpus


def round_trip(gpu, asynchronous, with_event, waits=True):
    """The caller drops every tensor as early as it may."""
    buffer = gpu.elastic_buffer()
    batch = gpu.batch()
    producer = gpu.work(*batch)
    options = {"async_with_compute_stream": asynchronous, "previous_event": buffer.capture() if with_event else None}
    unrelated = gpu.work()
    rows, _, _, handle, event = buffer.dispatch(*batch, num_experts=EXPERTS, **options)
    del batch
    overlapping, launches = gpu.work(), gpu.take()
    assert all(producer in each.after and (unrelated in each.after) != with_event for each in launches)
    assert (launches[-1] in overlapping.after) != asynchronous
    assert (launches[-1].stream.priority < 0) == (asynchronous or with_event)
    if not waits:
        return
    if asynchronous:
        event.current_stream_wait()
    assert launches[-1] in (experts := gpu.work(rows)).after

    options["previous_event"] = buffer.capture() if with_event else None
    out, _, event = buffer.combine(rows, handle, **options)
    del rows, handle
    if asynchronous:
        event.current_stream_wait()
    (summed,) = gpu.take("combine bf16")
    assert experts in summed.after and summed in gpu.work(out).after


@pytest.mark.parametrize("with_event", [False, True])
@pytest.mark.parametrize(("asynchronous", "waits"), [(False, True), (True, True), (True, False)])
@on_mock_gpus
def test_normal_mode(gpu, asynchronous, with_event, waits):
    round_trip(gpu, asynchronous, with_event, waits)


@pytest.mark.parametrize(
    ("mistake", "race"),
    [
        ("drops the tensors", "memory may be reused while 'dispatch' still uses it"),
        ("skips waits", "may use memory before"),
    ],
)
@on_mock_gpus
def test_the_mock_finds_races(gpu, mistake, race):
    target, name = (HeldTensors, "__del__") if mistake == "drops the tensors" else (mock_torch.Event, "wait")
    with mock.patch.object(target, name, lambda *_: None):
        gpu.elastic_buffer().dispatch(*gpu.batch(), num_experts=EXPERTS, async_with_compute_stream=True)
    assert any(race in each for each in mock_torch.races)
    mock_torch.races.clear()


@pytest.mark.parametrize("mode", ["normal", "low latency"])
@on_mock_gpus
def test_calls_from_two_streams_run_one_after_the_other(gpu, mode):
    buffer, lasts = gpu.elastic_buffer() if mode == "normal" else gpu.buffer(), []
    for stream in (gpu.stream, torch.cuda.Stream(), gpu.stream):
        with torch.cuda.stream(stream):
            if mode == "normal":
                buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)
            else:
                buffer.low_latency_dispatch(*gpu.batch()[:2], 8, EXPERTS)
        launches = gpu.take()
        assert all(each.stream is stream and each.after.issuperset(lasts) for each in launches)
        lasts.append(launches[-1])


@on_mock_gpus
def test_calls_stay_in_order_however_each_is_scheduled(gpu):
    buffer, batch, lasts = gpu.elastic_buffer(), gpu.batch(), []
    ways = {}, {"async_with_compute_stream": True}, {"previous_event": buffer.capture()}
    for options in itertools.chain(*itertools.product(ways, repeat=2)):
        buffer.dispatch(*batch, num_experts=EXPERTS, **options)
        launches = gpu.take()
        assert launches[0].after.issuperset(lasts)
        lasts.append(launches[-1])


@on_mock_gpus
def test_an_asynchronous_low_latency_call(gpu):
    buffer, (x, indices, _) = gpu.buffer(), gpu.batch()
    producer = gpu.work(x, indices)
    (rows, _), _, _, event, _ = buffer.low_latency_dispatch(x, indices, 8, EXPERTS, async_finish=True)
    del x, indices
    (call,) = gpu.take()
    assert producer in call.after and call not in gpu.work().after
    event.current_stream_wait()
    assert call in gpu.work(rows).after


@on_mock_gpus
def test_a_hook_receives_once_and_a_third_call_receives_the_first(gpu):
    buffer = gpu.buffer()

    def send():
        return buffer.low_latency_dispatch(*gpu.batch()[:2], 8, EXPERTS, use_fp8=False, return_recv_hook=True)[-1]

    hooks = [send(), send()]
    first, second = gpu.take("dispatch send", "dispatch send")
    hooks.append(send())
    receive, third = gpu.take("dispatch receive", "dispatch send")
    with torch.cuda.stream(torch.cuda.Stream()):
        for hook in hooks * 2:
            hook()
    receives = [receive, *gpu.take("dispatch receive", "dispatch receive")]
    for sent, received in zip((first, second, third), receives, strict=True):
        assert received.stream is gpu.stream and all(received[name] == sent[name] for name in ("request_id", "&out"))


@on_mock_gpus
def test_a_kernel_that_may_wait_for_peers_leaves_an_sm_free(gpu):
    buffer, sms = gpu.buffer(), gpu.module.query_limits(0, 1, 0).sms
    x, indices, weights = (each[:1].repeat(128, 1) for each in gpu.batch())

    def dispatch(**options):
        return buffer.low_latency_dispatch(x, indices, 128, EXPERTS, use_fp8=False, **options)

    rows, _, handle, _, _ = dispatch()
    dispatch(return_recv_hook=True), dispatch(return_recv_hook=True)
    buffer.low_latency_combine(rows, indices, weights, handle, return_recv_hook=True)
    whole, first_send, *others = gpu.take()
    assert first_send["blocks"] > sms  # No earlier call was open.
    assert max(each["blocks"] for each in (whole, *others)) == sms - 1


@contextlib.contextmanager
def capturing():
    stream = torch.cuda.Stream()
    stream.is_capturing = True
    with torch.cuda.stream(stream):
        yield


@on_mock_gpus
def test_a_captured_call_waits_for_nothing_outside_its_graph(gpu):
    buffer = gpu.elastic_buffer()
    buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)
    eager = gpu.take()
    with capturing():
        with pytest.raises(ValueError, match="in a CUDA graph it must be"):
            buffer.dispatch(*gpu.batch(), num_experts=EXPERTS)
        assert not gpu.take()
        buffer.dispatch(*gpu.batch(), num_experts=EXPERTS, do_cpu_sync=False)
    assert gpu.take()[-1].after.isdisjoint(eager)
