"""Checks that the machine has what NVSHMEM needs, and chooses the settings to start it with.

NVSHMEM ends the process on many setup problems, so those that can be detected beforehand are checked here. IBGDA is the
transport in which the GPU drives the NIC itself. Without it, a proxy thread on the CPU does so.
"""

from __future__ import annotations

import contextlib
import ctypes.util
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from deep_ep._backends.native import loader
from deep_ep.errors import SetupError

ROOT = Path("/")
_IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"


class Nic(NamedTuple):
    name: str
    active: bool


def list_nics() -> list[Nic]:
    """Lists the machine's RDMA NICs: InfiniBand, RoCE, EFA and Slingshot."""
    verbs = [
        Nic(card.name, any("ACTIVE" in state.read_text() for state in card.glob("ports/*/state")))
        for card in sorted(ROOT.glob("sys/class/infiniband/*"))
    ]
    return verbs + [Nic(card.name, True) for card in sorted(ROOT.glob("sys/class/cxi/*"))]


def is_on(variable: str) -> bool:
    """Whether a boolean environment variable is on, by NVSHMEM's rules."""
    return os.environ.get(variable, "0")[:1] not in "0nNfF"


def check_nic() -> None:
    """Raises unless the machine has an RDMA NIC that NVSHMEM can use."""
    transport = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "").strip().lower()
    if transport == "none" and not is_on(_IBGDA):
        raise SetupError("NVSHMEM_REMOTE_TRANSPORT=none leaves NVSHMEM no way to use a NIC", "unset it")
    if not (nics := list_nics()):
        raise SetupError("there is no RDMA NIC in /sys/class/infiniband", "run on nodes with InfiniBand, RoCE or EFA")
    if not any(nic.active for nic in nics):
        names = ", ".join(nic.name for nic in nics)
        raise SetupError(f"no RDMA NIC has an active port ({names})", "bring up a link (ibstat shows their states)")
    if transport == "libfabric":  # libfabric has its own ways to reach a NIC, so the checks below do not apply.
        return
    if not any(ROOT.glob("dev/infiniband/uverbs*")):
        raise SetupError("the RDMA NIC has no device in /dev/infiniband", "give the container --device=/dev/infiniband")
    if ctypes.util.find_library("ibverbs") is None:
        raise SetupError(
            "the RDMA NIC's library, libibverbs, is missing", "install rdma-core (apt install ibverbs-providers)"
        )


def needs_nic(hosts: int) -> bool:
    return hosts > 1 or is_on("NVSHMEM_DISABLE_P2P")


def ibgda_obstacle() -> SetupError | None:
    """Returns the reason why this build's kernels cannot use IBGDA with the installed NVSHMEM, if there is one."""
    module, running = loader.nvshmem(), loader.nvshmem_library_version()
    # Some releases changed the layout of IBGDA's queues, and NVSHMEM's own version check does not notice a mix.
    changes = [loader.numbers(release)[:2] for release in module.ibgda_layouts.split()]
    if not any(module.nvshmem_version[:2] < change <= running[:2] for change in changes):
        return None
    return SetupError(
        f"deep_ep was built for NVSHMEM {loader.dotted(module.nvshmem_version)}, whose IBGDA transport does not work "
        f"with the {loader.dotted(running)} that is installed",
        loader.rebuild_for_nvshmem(running),
    )


def unknown_version_warning() -> str | None:
    """Returns a warning if the installed NVSHMEM is newer than any that this release knows."""
    module, running = loader.nvshmem(), loader.nvshmem_library_version()
    if running <= loader.numbers(module.newest_nvshmem):
        return None
    return (
        f"NVSHMEM {loader.dotted(running)} is newer than {module.newest_nvshmem}, the newest that this deep_ep knows, "
        f"and may have changed IBGDA's queues. If calls across nodes fail or hang, set {_IBGDA}=0, or "
        f"{loader.rebuild_for_nvshmem(running)}"
    )


def _warn_of_unknown_version() -> None:
    if message := unknown_version_warning():
        warnings.warn(message, stacklevel=1)


def check_ibgda_driver() -> None:
    """Raises unless the GPU can map the NIC's registers, or GDRCopy lets the CPU write them. IBGDA needs either."""
    options = ROOT / "proc/driver/nvidia/params"
    if not (options.exists() and "PeerMappingOverride=1" in options.read_text()) and not (ROOT / "dev/gdrdrv").exists():
        raise SetupError(
            "the driver does not let the GPU map the NIC, so NVSHMEM will use its proxy transport",
            "load it with NVreg_RegistryDwords=PeerMappingOverride=1, or install GDRCopy (modprobe gdrdrv)",
        )


def check_running_transport() -> None:
    """Raises if an NVSHMEM that another library has started uses IBGDA, and this build's kernels cannot."""
    _warn_of_unknown_version()
    if is_on(_IBGDA) and (obstacle := ibgda_obstacle()):
        raise obstacle


def start_settings(hosts: int) -> dict[str, str]:
    """Returns the environment variables to start NVSHMEM with.

    They are defaults for what the user has not set, except that IBGDA is turned off if this build cannot use it.
    """
    _warn_of_unknown_version()
    settings = {"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1"}  # Both serve only collectives.
    if hosts == 1:
        settings["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    if needs_nic(hosts):
        settings[_IBGDA] = "1"
    else:
        settings |= {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1"}
    settings = {name: value for name, value in settings.items() if name not in os.environ}

    if (_IBGDA in settings or is_on(_IBGDA)) and (obstacle := ibgda_obstacle()):
        message = f"{obstacle.reason}, so it uses the slower proxy transport. To restore IBGDA, {obstacle.fix}"
        warnings.warn(message, stacklevel=1)
        settings[_IBGDA] = "0"
    return settings


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets variables only for the body: NVSHMEM needs them there, but child processes should not inherit them."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
