"""The calls that each framework makes on `Buffer`, in its order and with its arguments."""

import concurrent.futures
import os
import threading
import time
import weakref
from unittest import mock

import torch

import deep_ep
from deep_ep import Buffer, Config
from deep_ep.utils import EventHandle, EventOverlap
from tests.cases import Case, Combination, Inputs
from tests.low_latency_cases import CAPACITY, HIDDEN, Step, mask_of
from tests.pool import MIB, on_ranks

FP8 = Case(hidden=HIDDEN, dtype=torch.float8_e4m3fn, scale_columns=4)


def choosing(rank):
    """Selects the backend through the environment, since frameworks pass no `backend` argument."""
    return mock.patch.dict(os.environ, DEEP_EP_BACKEND=rank.backend)


def hinted_sizes(rank, configs=None):
    configs = configs or (Buffer.get_dispatch_config(rank.size), Buffer.get_combine_config(rank.size))
    hints = (Config.get_nvl_buffer_size_hint, Config.get_rdma_buffer_size_hint)
    return [max(hint(config, 2 * HIDDEN, rank.size) for config in configs) for hint in hints]


def low_latency_size(rank):
    return Buffer.get_low_latency_rdma_size_hint(CAPACITY, HIDDEN, rank.size, 4 * rank.size)


def normal_layer(
    buffer, inputs, previous=lambda: None, asynchronous=False, on_comm=False, configs=(None, None), alignment=1
):
    """A generator, which stops where frameworks switch to another micro-batch."""
    me, streams = inputs.rank.index, {"async_finish": asynchronous, "allocate_on_comm_stream": on_comm}
    x, indices, weights, combination = (
        inputs.x,
        inputs.indices[me],
        inputs.weights[me],
        Combination(inputs, weights=False),
    )
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        topk_idx=indices, num_experts=inputs.experts, previous_event=previous(), **streams
    )
    result = buffer.dispatch(
        x=x, handle=None, num_tokens_per_rank=per_rank, num_tokens_per_rdma_rank=per_node, is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert, topk_idx=indices, topk_weights=weights, expert_alignment=alignment,
        config=configs[0], previous_event=event, **streams,
    )  # fmt: skip
    yield
    if result[-1].event is not None:
        result[-1].current_stream_wait()
    inputs.check_dispatched(result, alignment)
    combined = buffer.combine(
        x=combination.arguments["x"],
        handle=result[4],
        topk_weights=None,
        config=configs[1],
        previous_event=previous(),
        **streams,
    )
    yield
    with combined[-1]:
        pass
    combination.check(combined)


def low_latency_layer(buffer, step, hook=True, dispatch_options=None, **combine_options):
    streams, arguments = {"async_finish": not hook, "return_recv_hook": hook}, step.dispatch_arguments()
    positional = [arguments.pop(name) for name in list(arguments)[:4]]
    result = buffer.low_latency_dispatch(*positional, **arguments, **streams, **dispatch_options or {})
    yield
    result[4]() if hook else result[3].current_stream_wait()
    step.check_dispatched(result)
    x, event, receive = buffer.low_latency_combine(
        **step.combine_arguments(), handle=result[2], **streams, **combine_options
    )
    yield
    receive() if hook else event.current_stream_wait()
    step.check_combined(x)


def interleaved(*layers):
    for _ in zip(*layers, strict=True):
        pass


def in_two_threads(rank, *layers):
    """Runs two layers in two threads. Each has its own stream, and they alternate at every yield."""
    may_run = [threading.Semaphore(1), threading.Semaphore(0)]
    if rank.device.type == "cuda":
        torch.cuda.synchronize()  # The inputs were made on this stream, for which the threads' streams do not wait.

    def run(index):
        with torch.cuda.stream(torch.cuda.Stream(rank.device) if rank.device.type == "cuda" else None):
            for _ in range(3):
                assert may_run[index].acquire(timeout=60)
                try:
                    next(layers[index], None)
                finally:
                    may_run[1 - index].release()

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))


@on_ranks(2)
def test_vllm_high_throughput(rank):
    with choosing(rank):
        buffer = Buffer(
            group=rank.group,
            num_nvl_bytes=1024 * MIB,
            num_rdma_bytes=0,
            low_latency_mode=False,
            num_qps_per_rank=1,
            explicitly_destroy=True,
        )
    assert weakref.WeakValueDictionary(key=buffer)["key"] is buffer and (deep_ep.Config | None)
    with mock.patch.object(Buffer, "num_sms", 20):
        Buffer.set_num_sms(8)
        configs = Buffer.get_dispatch_config(rank.size), Buffer.get_combine_config(rank.size)
    batches = Inputs(rank, FP8), Inputs(rank, Case(seed=1))
    in_two_threads(rank, *(normal_layer(buffer, each, buffer.capture, configs=configs) for each in batches))
    interleaved(normal_layer(buffer, batches[0], asynchronous=True))
    buffer.destroy()


@on_ranks(2)
def test_vllm_low_latency(rank):
    size = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=CAPACITY, hidden=HIDDEN, num_ranks=rank.size, num_experts=4 * rank.size
    )
    with choosing(rank):
        buffer = Buffer(
            group=rank.group, num_nvl_bytes=1024 * MIB, num_rdma_bytes=size, low_latency_mode=True, num_qps_per_rank=4,
            allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False, explicitly_destroy=True, enable_shrink=True,
        )  # fmt: skip
    for seed in (0, 2):
        steps = Step(rank, form="ue8m0", seed=seed), Step(rank, seed=seed + 1)
        outs = [
            torch.empty(step.tokens_of(rank.index), HIDDEN, dtype=torch.bfloat16, device=rank.device) for step in steps
        ]
        in_two_threads(
            rank, *(low_latency_layer(buffer, s, zero_copy=False, out=o) for s, o in zip(steps, outs, strict=True))
        )
        # This is how vLLM recovers from a fault.
        buffer.low_latency_update_mask_buffer(rank.index ^ 1, True)
        assert mask_of(rank, buffer) == {rank.index ^ 1}
        rank.barrier()
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.check()
        rank.barrier()
    buffer.destroy()


@on_ranks(2)
def test_sglang(rank):
    configs = Config(24, 6, 256, 6, 256), Config(num_sms=20, num_max_nvl_chunked_send_tokens=4)
    nvl, rdma = hinted_sizes(rank, configs)
    with choosing(rank):
        buffer = Buffer(
            rank.group,
            nvl,
            max(rdma, low_latency_size(rank)),
            low_latency_mode=True,
            num_qps_per_rank=max(4, Buffer.num_sms),
            allow_mnnvl=True,
        )
        decoding_only = Buffer(
            rank.group, 0, low_latency_size(rank), low_latency_mode=True, num_qps_per_rank=4, use_fabric=True
        )
    assert buffer.low_latency_mode and buffer.group_size == rank.size
    batches = Inputs(rank, FP8), Inputs(rank, Case(tokens=(0, 5)))
    interleaved(*(normal_layer(buffer, each, Buffer.capture, True, True, configs, alignment=128) for each in batches))
    buffer.clean_low_latency_buffer(CAPACITY, HIDDEN, 4 * rank.size)
    interleaved(*(low_latency_layer(buffer, Step(rank, form="ue8m0", seed=seed)) for seed in range(2)))
    interleaved(low_latency_layer(decoding_only, Step(rank), hook=False))


@on_ranks(2)
def test_nemo_automodel(rank):
    nvl, rdma = hinted_sizes(rank)
    with choosing(rank):
        buffer = Buffer(rank.group, nvl, rdma if Buffer.is_sm90_compiled() else 0, explicitly_destroy=True)
    assert (buffer.group, buffer.num_nvl_bytes) == (rank.group, nvl)
    inputs = Inputs(rank, Case())
    interleaved(normal_layer(buffer, inputs, lambda: EventOverlap(EventHandle()), True, True))

    handle, gradients = buffer.dispatch(**inputs.dispatch_arguments())[4], Combination(inputs)

    def backward():  # On one of autograd's threads.
        inputs.check_rows(buffer.dispatch(inputs.x, handle=handle, previous_event=None, async_finish=False)[0])
        gradients.check(
            buffer.combine(gradients.arguments["x"], handle, topk_weights=gradients.arguments["topk_weights"])
        )

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(backward).result()
    buffer.destroy()


@on_ranks(2)
def test_lmdeploy(rank):
    nvl, rdma = hinted_sizes(rank)
    with choosing(rank), mock.patch.object(Buffer, "num_sms", 20):
        Buffer.set_num_sms(20)
        buffer = Buffer(
            rank.group,
            nvl,
            max(rdma, low_latency_size(rank)),
            low_latency_mode=True,
            num_qps_per_rank=10,
            allow_mnnvl=True,
            explicitly_destroy=True,
        )
        buffer.set_num_sms(12)
        assert isinstance(buffer, Buffer) and Buffer.num_sms == 12
        for seed in (0, 2):  # Prefill, then decoding.
            interleaved(normal_layer(buffer, Inputs(rank, FP8), alignment=128))
            interleaved(
                *(normal_layer(buffer, Inputs(rank, Case(seed=seed + i)), buffer.capture, True, True) for i in range(2))
            )
            buffer.clean_low_latency_buffer(CAPACITY, HIDDEN, 4 * rank.size)
            interleaved(*(low_latency_layer(buffer, Step(rank, seed=seed + i)) for i in range(2)))
    buffer.destroy()


@on_ranks(2)
def test_deepxtrace(rank):
    with choosing(rank):
        buffer = Buffer(rank.group, 0, low_latency_size(rank), low_latency_mode=True, num_qps_per_rank=4)
    waits = torch.zeros(2, rank.size, dtype=torch.int64, device=rank.device)
    options = {"use_logfmt": False, "combine_wait_recv_cost_stats": waits[1]}
    for late in range(rank.size):  # A rank that is last to both calls has nothing to wait for.
        layer = low_latency_layer(buffer, Step(rank), False, {"dispatch_wait_recv_cost_stats": waits[0]}, **options)
        for delay in (0.5, 0.5, 0):  # Before the dispatch, the combine, and the last check.
            time.sleep(delay * (rank.index == late))
            next(layer, None)
    assert (waits >= 0).all() and waits.any(1).all(), waits
