"""Records the installed release's checkpoints in `releases/<version>/checkpoints/`. It needs no GPU.

Install the release's wheel beside the oldest torch that it supports, since newer ones can read what that writes. Then
run `python -m tests.compatibility.record_checkpoints`. For a list of experts and for grouped ones, it trains the
network of `tests/nn/models.py` for a step, and writes:

    <kind>-rank<r>.pt       the state dict of each of two ranks
    <kind>-layer.pickle     the layer of rank 1
    <kind>-shared-keys/     a distributed checkpoint of the network and AdamW, from two ranks
    <kind>-own-keys/        the same, with each rank's state under `rank<r>`
    <kind>-one-rank/        the same as the first, from a group of one rank
"""

import os
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import deep_ep
from tests.compatibility import RELEASES
from tests.nn import models


def rank_in(group):
    """Stands in for the `Rank` of `tests.pool`, which needs private modules that the release may lack."""
    where = {"index": group.rank(), "size": group.size(), "backend": "collective", "device": "cpu"}
    return SimpleNamespace(group=group, gloo_group=group, **where)


def run_rank(index, store, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)  # A checkpoint holds the path that it was given.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=index, world_size=2)
    only_rank_0 = dist.new_group([0])
    for kind in models.each_kind:
        network, _, state = models.trained_for_a_step(rank_in(dist.group.WORLD), kind)
        torch.save(network.state_dict(), f"{kind}-rank{index}.pt")
        dcp.save(state, checkpoint_id=f"{kind}-shared-keys")
        dcp.save({f"rank{index}": state}, checkpoint_id=f"{kind}-own-keys")
        if index == 1:
            Path(f"{kind}-layer.pickle").write_bytes(pickle.dumps(network.moe))
        else:
            _, _, state = models.trained_for_a_step(rank_in(only_rank_0), kind)
            dcp.save(state, checkpoint_id=f"{kind}-one-rank", process_group=only_rank_0)
    dist.barrier()
    dist.destroy_process_group()


def main():
    (folder := RELEASES / deep_ep.__version__ / "checkpoints").mkdir()  # A release is recorded only once.
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (f"{scratch}/store", folder), nprocs=2)
    print(f"recorded {deep_ep.__file__} in {folder}")


if __name__ == "__main__":
    main()
