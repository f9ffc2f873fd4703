"""Decoding with two micro-batches: while one's tokens travel, the other's experts run.

    torchrun --nproc-per-node 2 examples/decode.py

It runs on GPUs, shared if need be, or on the CPU.
"""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import deep_ep

CAPACITY, HIDDEN, LOCAL_EXPERTS, TOPK, LAYERS = 16, 256, 4, 2, 3


class Model:
    """Every rank holds the whole model, so that it can check its result. A real rank holds only its own experts."""

    def __init__(self, ranks: int) -> None:
        torch.manual_seed(0)
        self.num_experts = ranks * LOCAL_EXPERTS
        self.router = torch.randn(HIDDEN, self.num_experts) / HIDDEN**0.5
        self.experts = torch.randn(self.num_experts, HIDDEN, HIDDEN) / HIDDEN**0.5

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, indices = (x.float() @ self.router).topk(TOPK)
        return indices, scores.softmax(-1)

    def layer_in_one_process(self, x: torch.Tensor) -> torch.Tensor:
        indices, weights = self.route(x)
        return torch.einsum("th,tkhj,tk->tj", x.float(), self.experts[indices], weights)


def decode(model: Model, buffer: deep_ep.Buffer, states: list[torch.Tensor]) -> Iterator[None]:
    """Takes `states[0]` through the layers, appending each output. It yields whenever its tokens are under way."""
    for _ in range(LAYERS):
        x = states[-1]
        indices, weights = model.route(x)
        dispatched: Any = buffer.low_latency_dispatch(
            x, indices, CAPACITY, model.num_experts, use_fp8=False, return_recv_hook=True
        )
        rows, _, handle, _, receive = dispatched
        yield
        receive()

        # Rows past an expert's count are garbage that combine ignores, so nothing here has to wait for the counts.
        outputs = (rows.float() @ model.experts.split(LOCAL_EXPERTS)[buffer.rank]).bfloat16()
        combined: Any = buffer.low_latency_combine(outputs, indices, weights, handle, return_recv_hook=True)
        y, _, receive = combined
        yield
        receive()
        states.append(y)
    yield


def main() -> None:
    dist.init_process_group("gloo")
    group: Any = dist.group.WORLD
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.set_default_device("cuda")

    model = Model(group.size())
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(CAPACITY, HIDDEN, group.size(), model.num_experts)
    buffer = deep_ep.Buffer(group, num_rdma_bytes=size, low_latency_mode=True, explicitly_destroy=True)

    torch.manual_seed(1 + buffer.rank)
    batches = [[torch.randn(tokens, HIDDEN).bfloat16()] for tokens in (CAPACITY, 5)]
    for _ in zip(*(decode(model, buffer, states) for states in batches), strict=True):
        pass  # Each iteration advances one micro-batch to its next send, and then the other.
    buffer.check()

    for states in batches:
        for x, y in itertools.pairwise(states):
            torch.testing.assert_close(y.float(), model.layer_in_one_process(x), atol=0.03, rtol=0.02)
    print(f"rank {buffer.rank} ({buffer.backend}): every layer of both micro-batches matches one process\n", end="")
    buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
