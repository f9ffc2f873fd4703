"""`torch.compile` breaks its graph at a buffer's calls, and compiles the code between them."""

import functools
import subprocess
import sys

import pytest
import torch

import deep_ep
from tests import elastic_cases, low_latency_cases
from tests.cases import Case, Inputs
from tests.oracle import assert_identical
from tests.pool import MIB, on_ranks


def normal(buffer, x, indices, weights, experts):
    per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(indices, experts, buffer.capture(), True)
    event.current_stream_wait()
    rows, _, _, _, handle, event = buffer.dispatch(
        x * 2, None, per_rank, None, in_rank, per_expert, indices, weights, async_finish=True
    )
    with event:
        half = x / 2
    y = rows * 4  # The combine waits only for `previous`, so its input must be made before that.
    previous = deep_ep.EventOverlap(deep_ep.EventHandle())
    return buffer.combine(y, handle, config=deep_ep.Config(4), previous_event=previous)[0] - half


def low_latency(buffer, x, indices, weights, experts):
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x * 2, indices, 40, experts, use_fp8=False, return_recv_hook=True
    )
    hook()
    return buffer.low_latency_combine(rows * 4, indices, weights, handle)[0] - x / 2


def elastic(buffer, x, indices, weights, experts):
    rows, _, _, handle, _ = buffer.dispatch(x * 2, indices, weights, None, experts, 40, do_expand=True)
    handle.recv_src_metadata = handle.recv_src_metadata[: handle.num_recv_tokens]
    buffer.barrier()
    return buffer.combine(rows * 4, handle)[0] - x / 2


def made_on_first_use(rank, x, indices, weights, experts):
    buffer = deep_ep.Buffer(rank.group, MIB, backend=rank.backend)
    y = normal(buffer, x, indices, weights, experts)
    buffer.destroy()
    return y


@pytest.mark.platforms("collective", "native", "nvshmem_2x2")
@pytest.mark.parametrize("function", [normal, low_latency, elastic, made_on_first_use])
@on_ranks(2)
def test_compiled_code_around_the_calls(rank, function):
    make_buffer = {
        elastic: elastic_cases.make_buffer,
        made_on_first_use: lambda rank: rank,
    }.get(function, functools.partial(low_latency_cases.make_buffer, num_nvl_bytes=MIB))
    buffer, operations = make_buffer(rank), []

    def backend(graph, _):
        operations.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend)
    for seed, tokens in enumerate([37, (0, 11), 37]):
        inputs = Inputs(rank, Case(tokens, seed=seed))
        arguments = buffer, inputs.x, inputs.indices[rank.index], inputs.weights[rank.index], inputs.experts
        assert_identical(compiled(*arguments), function(*arguments))
    assert "mul" in operations, "the caller's own code was not compiled"
    assert not [name for name in operations if "empty" in name], "the library's code was compiled"


def test_a_torch_that_cannot_skip_code_objects_gets_the_public_decorator(monkeypatch):
    program = """
import torch, torch.distributed as dist
strategy = vars(torch._C._dynamo.eval_frame).pop("_FrameExecStrategy", None)
import deep_ep
if strategy:
    torch._C._dynamo.eval_frame._FrameExecStrategy = strategy
assert deep_ep.ElasticBuffer.dispatch.__wrapped__

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
buffer = deep_ep.ElasticBuffer(dist.group.WORLD, backend="collective")

@torch.compile(backend="eager")
def step(x):
    rows, _, _, handle, _ = buffer.dispatch(x * 2, torch.tensor([[0, 1]] * len(x)), None, None, 2, 20, do_expand=True)
    return buffer.combine(rows, handle)[0] + 1

for tokens in range(1, 12):
    assert torch.equal(step(torch.ones(tokens, 8)), torch.full((tokens, 8), 5.0))
"""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
