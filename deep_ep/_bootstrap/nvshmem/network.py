"""Checks that a group's hosts suit NVSHMEM, and chooses the variables to start it with.

NVSHMEM ends the process on many setup problems, so those that can be detected beforehand are checked here.
"""

from __future__ import annotations

import collections
import os
import warnings
from collections.abc import Sequence

import torch

from deep_ep._backends.native import loader
from deep_ep._bootstrap import ipc
from deep_ep._bootstrap.group import Bootstrap
from deep_ep._bootstrap.nvshmem import environment, ibgda, nics
from deep_ep.errors import SetupError

_FIRST_WITH_UNEVEN_HOSTS = (3, 9)


def needs_nic(hosts: int) -> bool:
    return hosts > 1 or environment.is_on("NVSHMEM_DISABLE_P2P")


def check_hosts(hosts: Sequence[str]) -> None:
    """Raises if the hosts have different numbers of ranks, and NVSHMEM refuses that. `hosts` has each rank's host."""
    counts, version = collections.Counter(hosts), loader.nvshmem_library_version()
    (fullest, most), (emptiest, fewest) = counts.most_common()[0], counts.most_common()[-1]
    if most != fewest and version < _FIRST_WITH_UNEVEN_HOSTS:
        raise SetupError(
            f"NVSHMEM {loader.dotted(version)} needs the same number of ranks on every host, and the group has {most} "
            f"on {fullest.split()[0]} and {fewest} on {emptiest.split()[0]}",
            "spread the ranks evenly, or install NVSHMEM 3.9 or later",
        )


def _uses_nic_for_atomics(bootstrap: Bootstrap) -> bool:
    """Whether the ranks of one host should use its NIC, because their GPUs lack atomics on each other, as over PCIe."""
    if all(bootstrap.run_on_all(lambda: ipc.has_peer_atomics(torch.cuda.current_device(), bootstrap.members))):
        return False

    def has_nic() -> bool:
        try:
            nics.check()
        except SetupError as error:
            problem = "this host's GPUs may lack atomics on each other, for which NVSHMEM would need a NIC"
            warnings.warn(f"{problem}, but {error.reason}. Low-latency calls may time out", stacklevel=1)
            return False
        return True

    return all(bootstrap.run_on_all(has_nic))


def _socket_interface(hosts: int) -> str:
    """Returns the interfaces on which NVSHMEM's ranks should find each other, written as for NCCL. It may be empty."""
    if hosts == 1:
        return "lo"
    gloo = os.environ.get("GLOO_SOCKET_IFNAME", "").strip()
    return os.environ.get("NCCL_SOCKET_IFNAME", "").strip() or (gloo and f"={gloo}")  # The = asks for whole names.


def start_settings(bootstrap: Bootstrap) -> dict[str, str]:
    """Returns the environment variables to start NVSHMEM with. All ranks must call it.

    They are defaults for what the user has not set, except that IBGDA is turned off unless every rank can use it.
    """
    bootstrap.run_on_all(lambda: check_hosts([member.host for member in bootstrap.members]))
    defaults = {"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1"}  # Both serve only collectives.
    if interface := _socket_interface(bootstrap.hosts):
        defaults["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = interface

    if needs_nic(bootstrap.hosts) or _uses_nic_for_atomics(bootstrap):
        defaults |= nics.settings()
        forced = {environment.IBGDA: str(int(all(bootstrap.run_on_all(ibgda.choose))))}
    else:
        defaults |= {environment.TRANSPORT: "none", "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1"}
        forced = {environment.IBGDA: "0"} if environment.is_on(environment.IBGDA) else {}
    return {name: value for name, value in defaults.items() if name not in os.environ} | forced
