"""`deep-ep doctor`'s test of peer access. It starts a rank on each GPU, and has them do what a new buffer does."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch.distributed as dist

from deep_ep._backends.base import Options
from deep_ep._backends.point_to_point import PointToPoint
from deep_ep._bootstrap import ipc, topology
from deep_ep._common import settings
from deep_ep.errors import SetupError
from deep_ep.tools.commands.launch import launch_locally


def probe(gpus: int) -> None:
    """Raises SetupError unless real bytes travel each way between all GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "obstacle")
        if launch_locally(_probe_on_rank, argparse.Namespace(result=result), gpus):
            raise SetupError(
                "the test of peer access did not finish, for the reason on standard error",
                "run doctor again when every GPU has room for another process (nvidia-smi shows their use)",
            )
        if result.exists():
            raise SetupError(
                f"groups go through host memory, because the GPUs cannot reach each other's: {result.read_text()}",
                "remove that cause, or accept host memory (export DEEP_EP_PEER_ACCESS=0)",
            )


def _probe_on_rank(arguments: argparse.Namespace) -> int:
    assert dist.group.WORLD is not None
    p2p, options = PointToPoint(dist.group.WORLD, settings.timeout(None)), Options(0)
    try:
        ipc.connect(topology.connect_ranks(p2p, "cuda", options), options)
    except ipc.NoSharedMemoryError as obstacle:
        if p2p.rank == 0:  # All ranks get the same error.
            arguments.result.write_text(str(obstacle))
    return 0
