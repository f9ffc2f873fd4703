"""How even `plan_balance` makes random loads, and how long it takes. It needs no GPU.

    python benchmarks/balance.py

The experts' popularity is log-normal, and each token draws its experts without replacement. That is slow, so all ranks
draw their tokens from one set of 8192.
"""

import argparse
import statistics
import time

import torch

import deep_ep

EXPERTS, TOKENS, TOPK, SPARE_SLOTS, SIGMA = 256, 4096, 8, 2, 1.0
SHAPES = [(8, 8), (64, 64), (64, 8)]  # The ranks in all, and on each node.


def random_counts(ranks: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.empty(EXPERTS).log_normal_(0, SIGMA, generator=generator).expand(2 * TOKENS, -1)
    tokens = torch.multinomial(popularity, TOPK, generator=generator)
    chosen = tokens[torch.randint(len(tokens), (ranks, TOKENS), generator=generator)]
    return torch.stack([each.flatten().bincount(minlength=EXPERTS) for each in chosen])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="the number of batches for each shape (default: 20)")
    seeds = range(parser.parse_args().seeds)
    print("| Ranks | On a node | Before | After | Worst after | Copies | Time to plan |\n" + "|---" * 7 + "|")
    for ranks, on_a_node in SHAPES:
        before, after, copies, seconds = [], [], [], []
        for seed in seeds:
            counts, nodes = random_counts(ranks, seed), [rank // on_a_node for rank in range(ranks)]
            start = time.perf_counter()
            plan = deep_ep.plan_balance(counts, SPARE_SLOTS, nodes=nodes)
            seconds.append(time.perf_counter() - start)
            before.append(int(counts.sum(0).view(ranks, -1).sum(1).max()) / (TOKENS * TOPK))
            after.append(int(plan.loads().max()) / (TOKENS * TOPK))
            copies.append(int((plan.experts >= 0).sum()))
        loads = f"{statistics.mean(before):.2f} | {statistics.mean(after):.3f} | {max(after):.3f}"
        costs = f"{statistics.mean(copies):.0f} | {statistics.median(seconds) * 1e3:.1f} ms"
        print(f"| {ranks} | {on_a_node} | {loads} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
