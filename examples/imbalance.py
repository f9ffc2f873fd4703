"""Why does combine take 2 ms, 70 us, 70 us, over and over? Two causes, and the cure for each.

    torchrun --nproc-per-node 8 examples/imbalance.py traces
    deep-ep report traces --html

In the first scenarios the experts are perfectly balanced, but one rank in four has 256 tokens, and the others 16. Each
scenario adds work that grows with a rank's own tokens, such as a shared expert. docs/troubleshooting.md goes through
the results. In the last scenario one layer has a hot expert, and halfway through it gets spare slots, as in
docs/balancing.md. Each scenario is traced under its name.

Ranks that share a GPU need benchmarks/with_mps.sh. With DEEP_EP_RANKS_PER_NODE=4 all traffic goes through NVSHMEM.
"""

import argparse
import os
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import deep_ep.nn

HEAVY, LIGHT, LOCAL_EXPERTS, TOPK, LAYERS = 256, 16, 8, 8, 3
SECONDS_PER_TOKEN = 8e-6
TRAINING_TOKENS = 4096


class Scenario(NamedTuple):
    name: str
    working_layers: int  # How many of a step's three layers have the extra work.
    overlapped: bool = False
    even: bool = False


SCENARIOS = [
    Scenario("no work", 0),
    Scenario("work in every layer", 3),
    Scenario("work in one layer of three", 1),
    Scenario("the same, between combine and its hook", 1, overlapped=True),
    Scenario("the same, with tokens spread evenly", 1, even=True),
]


def work(x: torch.Tensor) -> None:
    """Stands in for extra work by sleeping, so that ranks which share a GPU do not slow each other down."""
    if x.is_cuda:
        torch.cuda._sleep(int(len(x) * SECONDS_PER_TOKEN * 2e9))  # It counts cycles, at about 2 GHz.
    else:
        time.sleep(len(x) * SECONDS_PER_TOKEN)


def run(buffer: deep_ep.Buffer, scenario: Scenario, hidden: int, steps: int) -> float:
    """Returns the seconds for one step."""
    ranks = buffer.group_size
    batches = [LIGHT if rank % 4 else HEAVY for rank in range(ranks)]
    tokens, experts = sum(batches) // ranks if scenario.even else batches[buffer.rank], ranks * LOCAL_EXPERTS
    x, weights = torch.randn(tokens, hidden).bfloat16(), torch.full((tokens, TOPK), 1 / TOPK)
    indices = (torch.arange(tokens)[:, None] + torch.arange(TOPK) * ranks) % experts  # Loads all experts equally.
    outputs = torch.zeros(LOCAL_EXPERTS, ranks * HEAVY, hidden, dtype=torch.bfloat16)

    dist.barrier()
    start = time.perf_counter()
    for layer in list(range(LAYERS)) * steps:
        handle = buffer.low_latency_dispatch(x, indices, HEAVY, experts)[2]
        if layer < scenario.working_layers and not scenario.overlapped:
            work(x)
        hook = buffer.low_latency_combine(outputs, indices, weights, handle, return_recv_hook=scenario.overlapped)[2]
        if layer < scenario.working_layers and scenario.overlapped:
            work(x)
        if hook is not None:
            hook()
    buffer.check()
    return (time.perf_counter() - start) / steps


class SlowExpert(torch.nn.Linear):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        work(rows)
        return super().forward(rows)


def run_with_a_hot_expert(layers: list[deep_ep.nn.ExpertParallel], steps: int) -> float:
    """In the first layer all tokens choose expert 0, and in the others they are spread evenly."""
    x, weights = torch.randn(TRAINING_TOKENS, 8), torch.ones(TRAINING_TOKENS, 1)
    even = torch.arange(TRAINING_TOKENS)[:, None] % dist.get_world_size()
    dist.barrier()
    start = time.perf_counter()
    for layer in layers * steps:
        y = layer(x, torch.zeros_like(even) if layer is layers[0] else even, weights)
    y.cpu()  # Waits for the GPU.
    return (time.perf_counter() - start) / steps


def show(name: str, seconds: float) -> None:
    if dist.get_rank() == 0:
        print(f"{name:52}{seconds * 1e3:7.2f} ms a step", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for the traces")
    parser.add_argument("--steps", type=int, default=100, help="of three layers, in each scenario (default: 100)")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    group: Any = dist.group.WORLD
    hidden = 7168 if torch.cuda.is_available() else 128
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.set_default_device("cuda")
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(HEAVY, hidden, group.size(), group.size() * LOCAL_EXPERTS)
    buffer = deep_ep.Buffer(group, 0, size, low_latency_mode=True, allow_nvlink_for_low_latency_mode=False)

    for scenario in SCENARIOS:
        run(buffer, scenario, hidden, steps=1)
        with deep_ep.trace(options.folder, label=scenario.name):
            seconds = run(buffer, scenario, hidden, options.steps)
        show(f"{buffer.backend}: {scenario.name}", seconds)
    buffer.destroy()

    layers = [deep_ep.nn.ExpertParallel([SlowExpert(8, 8)], group.size(), min_rows=1500) for _ in range(LAYERS)]
    run_with_a_hot_expert(layers, steps=1)
    with deep_ep.trace(options.folder, label="a hot expert, and then spare slots"):
        for slots in (0, 1):
            layers[0].spare_slots = slots
            seconds = run_with_a_hot_expert(layers, max(1, options.steps // 8))
            show(f"a hot expert, with spare_slots={slots}", seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
