"""What one rank sends to other nodes in a call, and how long a network would take for it. A model, not a measurement.

Sizes come from the nvshmem module's layout code, so that must be installed; no GPU is needed. The tests count what the
kernels really send, and compare it with `normal` and `low_latency` here.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from deep_ep import Buffer, Config
from deep_ep._backends.native import loader


class Traffic(NamedTuple):
    puts: float  # Puts, each of which comes with its signal.
    signals: float  # Signals that are sent without a put.
    bytes: float

    @property
    def operations(self) -> float:
        """What NVSHMEM's transport carries out. Each signal is an atomic, which follows its put after a fence.

        The fences are not counted. They cost nothing with IBGDA or IBRC, but with libfabric each takes a round trip.
        """
        return 2 * self.puts + self.signals

    def plus(self, other: Traffic) -> Traffic:
        return Traffic(*(a + b for a, b in zip(self, other, strict=True)))


def normal(remote_ranks: int, runs: float, answers: float, packets: float, packet_bytes: int) -> Traffic:
    """Models a cached dispatch or a combine.

    A rank sends a call header to each remote rank, its own packets in runs, and a signal for each run that it answers.
    """
    headers = remote_ranks * loader.nvshmem().message_bytes(1, 1)["header"]
    return Traffic(remote_ranks + runs, answers, headers + packets * packet_bytes)


def geometry(nodes: int, *row_bytes: int) -> Any:
    """The `span`, `chunks_per_row` and `packet_bytes` on an H100, for these rows, indices, weights and scales."""
    module = loader.nvshmem()
    payload, h100 = [(0, size, 4, size) for size in row_bytes], module.Limits(132, 227 << 10, 50 << 20, 264)
    return module.dispatch_geometry(payload, module.RowForm.COMPACT, nodes, 1, 1 << 30, h100)


def routing(ranks: int, remote_ranks: int, remote_nodes: int, local_experts: int, most_tokens: int) -> Traffic:
    """Models what a dispatch without a handle adds.

    A rank sends each remote rank a handshake with its token counts, and its bitmaps through a gateway on each node.
    """
    sizes = loader.nvshmem().message_bytes(ranks, local_experts)
    rounds = math.ceil(most_tokens / sizes["bitmap_tokens"])
    per_rank = sizes["counts"] + rounds * sizes["bitmap"]
    return Traffic(remote_ranks + rounds * remote_nodes, 0, remote_ranks * per_rank)


def low_latency(remote_ranks: int, rows: float, row_bytes: int, header_bytes: int = 0) -> Traffic:
    """Models a low-latency call.

    A rank sends each remote rank a call header, and a pack with its rows. In a dispatch, every pack also has counts and
    records, in `header_bytes`. In a combine, this assumes that every rank gets a row.
    """
    per_rank = loader.nvshmem().message_bytes(1, 1)["header"] + header_bytes
    return Traffic(2 * remote_ranks, 0, remote_ranks * per_rank + rows * row_bytes)


def fp8_put_bytes(ranks: int, tokens: int, hidden: int, local_experts: int, topk: int) -> dict[str, int]:
    module = loader.nvshmem()
    experts = module.Experts(local_experts, topk, True)
    return module.low_latency_put_bytes(
        module.Shape(ranks, tokens, hidden, experts, module.Element.BFLOAT16, module.Cast.FP8), tokens
    )


def calls_of(ranks: int, options: argparse.Namespace) -> dict[str, Traffic]:
    hidden, topk, per_node = options.hidden, options.topk, options.ranks_per_node
    local, remote, nodes = options.experts // ranks, ranks - per_node, ranks // per_node

    def reached(experts: int) -> float:
        """The chance that a token has one of these experts."""
        return 1 - math.comb(options.experts - experts, topk) / math.comb(options.experts, topk)

    def transfer(*row_bytes: int) -> Traffic:
        links, chance = geometry(nodes, *row_bytes), reached(local * per_node)
        chunks, tokens_per_span = options.tokens * links.chunks_per_row, math.ceil(links.span / links.chunks_per_row)
        runs = (nodes - 1) * math.ceil(chunks / links.span) * (1 - (1 - chance) ** tokens_per_span)
        return normal(remote, runs, runs, (nodes - 1) * chunks * chance, links.packet_bytes)

    decoding, puts = options.decode_tokens, fp8_put_bytes(ranks, options.decode_tokens, hidden, local, topk)
    return {
        "dispatch": transfer(2 * hidden, 8 * topk, 4 * topk, 0).plus(
            routing(ranks, remote, nodes - 1, local, options.tokens)
        ),
        "combine": transfer(2 * hidden, 0, 0, 0),
        "low_latency_dispatch": low_latency(
            remote, decoding * remote * reached(local), puts["message"], puts["routing"]
        ),
        "low_latency_combine": low_latency(remote, decoding * topk * remote / ranks, 2 * hidden),
    }


def _report(ranks: int, options: argparse.Namespace) -> None:
    module, hidden, per_node, decoding = loader.nvshmem(), options.hidden, options.ranks_per_node, options.decode_tokens
    layout = module.Nodes([rank // per_node for rank in range(ranks)])
    hints = (
        Config().get_nvl_buffer_size_hint(2 * hidden, ranks),
        Buffer.get_low_latency_rdma_size_hint(decoding, hidden, ranks, options.experts),
    )
    windows = (
        module.WindowLayout(layout, hints[0], 0, False).bytes,
        module.WindowLayout(layout, 0, hints[1], True).bytes,
    )
    for name, traffic in calls_of(ranks, options).items():
        by_bytes = traffic.bytes / options.gigabytes / 1e3
        by_operations = traffic.operations / options.million_operations
        print(
            f"| {ranks} | `{name}` | {windows[name.startswith('low')] / 1e6:.0f} | {traffic.puts:.0f} | "
            f"{traffic.puts + traffic.signals:.0f} | {traffic.bytes / 1e6:.1f} | {by_bytes:.0f} | {by_operations:.0f} |"
        )


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256], help="group sizes")
    parser.add_argument("--ranks-per-node", type=int, default=8, help="must divide them")
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank, in normal mode")
    parser.add_argument("--decode-tokens", type=int, default=128, help="on each rank, in low-latency mode")
    parser.add_argument("--hidden", type=int, default=7168, help="bf16 elements")
    parser.add_argument("--experts", type=int, default=256, help="chosen uniformly")
    parser.add_argument("--topk", type=int, default=8, help="experts for each token")
    parser.add_argument("--gigabytes", type=float, default=50, help="that a rank's NIC sends in a second")
    parser.add_argument(
        "--million-operations", "--million-messages", type=float, default=1.5, help="puts and atomics in a second"
    )
    options = parser.parse_args(arguments)
    for ranks in options.ranks:
        if ranks % options.ranks_per_node or options.experts % ranks:
            parser.error(f"--ranks has {ranks}; it must be a multiple of --ranks-per-node and divide --experts")
    return options


def main() -> None:
    options = parse()
    print("| Ranks | Call | Window, MB | Puts | Atomics | MB sent | us, by bytes | us, by operations |")
    print("|---|---|---|---|---|---|---|---|")
    for ranks in options.ranks:
        _report(ranks, options)


if __name__ == "__main__":
    main()
