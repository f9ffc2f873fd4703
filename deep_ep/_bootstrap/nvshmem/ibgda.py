"""Decides whether NVSHMEM can use IBGDA, the transport in which the GPU drives the NIC itself.

Without it, a proxy thread on the CPU does so, which handles far fewer messages.
"""

from __future__ import annotations

import warnings

from deep_ep._backends.native import loader
from deep_ep._bootstrap.nvshmem import environment, nics
from deep_ep._bootstrap.nvshmem.environment import IBGDA
from deep_ep.errors import SetupError


def build_obstacle() -> SetupError | None:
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


def _capable_nics() -> list[str]:
    return [nic.name for nic in nics.in_use() if nic.driver.startswith("mlx5")]


def machine_obstacle() -> SetupError | None:
    """Returns the reason why this machine cannot use IBGDA, if there is one."""
    if not (capable := _capable_nics()):
        drivers = ", ".join(sorted({nic.driver for nic in nics.in_use()}))
        return SetupError(f"IBGDA needs a NIC with the mlx5 driver, and these have {drivers}", "use ConnectX NICs")
    if not any(nics.name_prefix() in name for name in capable):
        return SetupError(
            f"IBGDA skips the NICs {', '.join(capable)}, whose names lack {nics.name_prefix()!r}",
            f"set {environment.NIC_PREFIX} to the start of their names",
        )
    # NVSHMEM does not fall back to the proxy thread if this library is missing. It fails to start.
    if not nics.library_loads("libmlx5.so.1"):
        return SetupError(
            "IBGDA needs libmlx5.so.1, which does not load", "install rdma-core (apt install ibverbs-providers)"
        )
    return None


def doorbell() -> str:
    """Says how IBGDA tells the NIC of new work. From fastest to slowest: "gpu", "gdrcopy" or "host"."""
    options = nics.ROOT / "proc/driver/nvidia/params"
    if options.exists() and "PeerMappingOverride=1" in options.read_text():
        return "gpu"
    return "gdrcopy" if nics.has_gdrcopy() else "host"


def unknown_version_warning() -> str | None:
    """Returns a warning if the installed NVSHMEM is newer than any that this release knows."""
    module, running = loader.nvshmem(), loader.nvshmem_library_version()
    if running <= loader.numbers(module.newest_nvshmem):
        return None
    return (
        f"NVSHMEM {loader.dotted(running)} is newer than {module.newest_nvshmem}, the newest that this deep_ep knows, "
        f"and may have changed IBGDA's queues. If calls across nodes fail or hang, set {IBGDA}=0, or "
        f"{loader.rebuild_for_nvshmem(running)}"
    )


def warn_of_unknown_version() -> None:
    if message := unknown_version_warning():
        warnings.warn(message, stacklevel=1)


def choose() -> bool:
    """Whether this rank should use IBGDA. It warns if the NICs allow that or the user asked for it, and it cannot."""
    if not environment.is_on(IBGDA, default="1" if _capable_nics() else "0"):
        return False
    if obstacle := build_obstacle() or machine_obstacle():
        message = f"{obstacle.reason}, so it uses the slower proxy transport. To restore IBGDA, {obstacle.fix}"
        warnings.warn(message, stacklevel=1)
    return obstacle is None


def check_running() -> None:
    """Raises if an NVSHMEM that another library has started uses IBGDA, and this build's kernels cannot."""
    if environment.is_on(IBGDA) and (obstacle := build_obstacle()):
        raise obstacle
