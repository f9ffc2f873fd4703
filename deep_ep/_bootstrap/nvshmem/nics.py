"""Finds the machine's RDMA NICs, checks that NVSHMEM can use them, and says which variables they need.

What a NIC needs follows from its kernel driver. Its name says little, because udev may have changed it.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from deep_ep._backends.native import loader
from deep_ep._bootstrap.nvshmem import environment
from deep_ep.errors import SetupError

ROOT = Path("/")
DEFAULT_PREFIX = "mlx5"  # NVSHMEM skips the NICs whose names lack this, unless it is given another prefix.

# The drivers of the NICs that NVSHMEM reaches through libfabric. All others are reached through libibverbs.
_LIBFABRIC_NICS = {"efa": "EFA", "cxi": "Slingshot"}
_FIRST_WITH_SAFE_LIBFABRIC = (3, 5)  # Before that, a signal could arrive before the row that it announces.


class Nic(NamedTuple):
    name: str
    active: bool
    driver: str


def _driver(card: Path) -> str:
    """A container may hide the link to the driver. The kernel's own name for a NIC begins with its driver's."""
    link = card / "device/driver"
    return link.resolve().name if link.is_symlink() else card.name.partition("_")[0]


def list_nics() -> list[Nic]:
    """Lists the machine's RDMA NICs: InfiniBand, RoCE, EFA and Slingshot."""
    verbs = [
        Nic(card.name, any("ACTIVE" in state.read_text() for state in card.glob("ports/*/state")), _driver(card))
        for card in sorted(ROOT.glob("sys/class/infiniband/*"))
    ]
    return verbs + [Nic(card.name, True, "cxi") for card in sorted(ROOT.glob("sys/class/cxi/*"))]


def in_use() -> list[Nic]:
    """Lists the active NICs of the kind that NVSHMEM will use. With both kinds, libfabric's must be asked for."""
    active = [nic for nic in list_nics() if nic.active]
    libfabric = [nic for nic in active if nic.driver in _LIBFABRIC_NICS]
    verbs = [nic for nic in active if nic not in libfabric]
    return (libfabric or verbs) if environment.transport() == "libfabric" else (verbs or libfabric)


def library_loads(file: str) -> bool:
    try:
        ctypes.CDLL(file)
    except OSError:
        return False
    return True


def has_gdrcopy() -> bool:
    return (ROOT / "dev/gdrdrv").exists() and library_loads("libgdrapi.so.2")


def check() -> None:
    """Raises unless the machine has an RDMA NIC that NVSHMEM can use."""
    if environment.transport() == "none" and not environment.is_on(environment.IBGDA):
        raise SetupError(f"{environment.TRANSPORT}=none leaves NVSHMEM no way to use a NIC", "unset it")
    if not (nics := list_nics()):
        raise SetupError("there is no RDMA NIC in /sys/class/infiniband", "run on nodes with InfiniBand, RoCE or EFA")
    if not (used := in_use()):
        names = ", ".join(nic.name for nic in nics)
        raise SetupError(f"no RDMA NIC has an active port ({names})", "bring up a link (ibstat shows their states)")

    driver = used[0].driver
    if driver != "cxi" and not any(ROOT.glob("dev/infiniband/uverbs*")):
        raise SetupError("the RDMA NIC has no device in /dev/infiniband", "give the container --device=/dev/infiniband")
    if driver in _LIBFABRIC_NICS:
        _check_libfabric(driver)
    elif not library_loads("libibverbs.so.1"):
        raise SetupError(
            "the RDMA NIC's library, libibverbs, is missing", "install rdma-core (apt install ibverbs-providers)"
        )


def _check_libfabric(driver: str) -> None:
    kind = _LIBFABRIC_NICS[driver]
    if (transport := environment.transport()) not in ("", "libfabric"):
        raise SetupError(f"{environment.TRANSPORT} is {transport}, but {kind} needs libfabric", "unset it")
    if (version := loader.nvshmem_library_version()) < _FIRST_WITH_SAFE_LIBFABRIC:
        raise SetupError(
            f"on {kind}, NVSHMEM {loader.dotted(version)} can announce a row before it has arrived",
            "install NVSHMEM 3.5 or later, which torch brings from 2.15 on",
        )
    if not library_loads("libfabric.so.1"):
        raise SetupError(
            f"{kind} needs libfabric.so.1, which does not load", "install it, and add its folder to LD_LIBRARY_PATH"
        )
    if driver == "efa" and not has_gdrcopy():
        raise SetupError(
            "EFA needs GDRCopy for NVSHMEM's signals, and /dev/gdrdrv or libgdrapi.so.2 is missing",
            "install GDRCopy (modprobe gdrdrv), and give the container --device=/dev/gdrdrv",
        )


def name_prefix() -> str:
    """Returns what a NIC's name must contain for NVSHMEM to use it: the user's choice, or one that fits the NICs."""
    names = [nic.name for nic in in_use()]
    common = os.path.commonprefix(names)  # noqa: RUF071  These are not paths.
    is_needed = common and not any(DEFAULT_PREFIX in name for name in names)
    return os.environ.get(environment.NIC_PREFIX, common if is_needed else DEFAULT_PREFIX)


def settings() -> dict[str, str]:
    """Returns the variables that NVSHMEM needs for this machine's NICs, which have passed `check`."""
    if (driver := in_use()[0].driver) not in _LIBFABRIC_NICS:
        return {} if (prefix := name_prefix()) == DEFAULT_PREFIX else {environment.NIC_PREFIX: prefix}
    common = {environment.TRANSPORT: "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": driver, "NVSHMEM_DISABLE_CUDA_VMM": "1"}
    return common | ({"FI_EFA_ENABLE_SHM_TRANSFER": "0"} if driver == "efa" else {})
