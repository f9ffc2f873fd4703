"""Records the installed release in `releases/<version>/`, where the tests find it. It needs no GPU.

Install the release's wheel, run `python -m tests.compatibility.record` in the repository, and commit the new folder:

    interface.json  public names, signatures, attributes, flags, environment variables and the keys of `doctor --json`
    traces/         the trace files of two CPU ranks
    report.json     what `deep-ep report --json` says about them, which has every key of that command
    pickles/        pickled objects
    pickles.json    their contents, and the output of the pickled layer
"""

import contextlib
import json
import os
import pickle
import sys
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist

import deep_ep
from tests.compatibility import RELEASES, interface, samples

RANKS, TOKENS, HIDDEN, EXPERTS = 2, 32, 128, 8


def trace_both_modes(folder):
    """One run has a straggler, a hot expert and a period, and another fails, so that the report uses all its keys."""
    rank = dist.get_rank()
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, RANKS, EXPERTS)
    buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, size, low_latency_mode=True, backend="collective", timeout=5)
    x, weights = torch.ones(TOKENS, HIDDEN, dtype=torch.bfloat16), torch.ones(TOKENS, 2)
    indices = torch.tensor([[0, 1 + token % (EXPERTS - 1)] for token in range(TOKENS)])
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, EXPERTS)
    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}

    with deep_ep.trace(folder, "both modes"):
        for step in range(24):
            time.sleep(rank * (0.1, 0.4)[step % 2])
            rows, _, _, _, handle, _ = buffer.dispatch(x, **layout, topk_idx=indices, topk_weights=weights)
            buffer.combine(rows, handle)
        for _ in range(3):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, indices, TOKENS, EXPERTS, use_fp8=False)
            buffer.low_latency_combine(rows, indices, weights, handle)

    with deep_ep.trace(folder, "rank 1 misses a call"):
        buffer.dispatch(x, **layout)
        if rank == 0:
            with contextlib.suppress(deep_ep.PeerTimeoutError):
                buffer.dispatch(x, **layout)
        else:
            time.sleep(6)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_files(group, folder):
    write_json(folder / "interface.json", interface.describe(group))
    write_json(folder / "report.json", interface.run_json("report", str(folder / "traces")))
    objects, output = samples.make_samples(group)
    (folder / "pickles").mkdir()
    for name, value in objects.items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))
    contents = {name: samples.contents(value) for name, value in objects.items()}
    write_json(folder / "pickles.json", {"contents": contents, "output of the layer": output})


def run_rank(rank, store, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    only_rank_0 = dist.new_group([0])
    with mock.patch("socket.gethostname", return_value="host"):  # Trace files name their host.
        trace_both_modes(folder / "traces")
    dist.all_reduce(torch.zeros(1), group=dist.new_group())  # A barrier, on a group that has not timed out.
    if rank == 0:
        write_files(only_rank_0, folder)
    dist.destroy_process_group()


def main():
    folder = RELEASES / deep_ep.__version__
    if folder.exists():
        sys.exit(f"{folder} exists; a release is recorded only once")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (f"{scratch}/store", folder), nprocs=RANKS)
    print(f"recorded {deep_ep.__file__} in {folder}")


if __name__ == "__main__":
    main()
