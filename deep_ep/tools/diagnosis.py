"""Finds out which features work on this machine, and why the others do not. It needs no GPU and starts no NVSHMEM."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import shlex
from collections.abc import Callable
from typing import Any

import torch

from deep_ep._backends.native import driver, loader, remedies
from deep_ep._bootstrap.nvshmem import ibgda, nics, world
from deep_ep._common import settings
from deep_ep.build import build_info
from deep_ep.errors import SetupError
from deep_ep.tools import variables
from deep_ep.version import __version__


def _gpus() -> list[dict[str, Any]]:
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return [
        {
            "name": (gpu := torch.cuda.get_device_properties(index)).name,
            "architecture": f"sm{gpu.major}{gpu.minor}",
            "memory_bytes": gpu.total_memory,
            "peers": [
                other for other in range(count) if other != index and torch.cuda.can_device_access_peer(index, other)
            ],
        }
        for index in range(count)
    ]


def _nvshmem() -> dict[str, str | None]:
    try:
        library = loader.dotted(loader.nvshmem_library_version())
    except SetupError:
        library = None
    bindings = (
        each.version
        for cuda in remedies.OLDEST_DRIVERS
        for each in importlib.metadata.distributions(name=f"nvshmem4py-cu{cuda}")
    )
    return {"library": library, "nvshmem4py": next(bindings, None)}


def _picked() -> dict[str, dict[str, str]]:
    """Returns the file of each native module that loads, and why the loader took that one."""
    picked = {}
    with contextlib.suppress(SetupError):
        core = loader.core()
        cuda = core.cuda_version[0]
        reason = f"it is the only one, and runs beside any torch on driver {remedies.OLDEST_DRIVERS[cuda]} or later"
        picked["core"] = {"file": core.__file__, "reason": reason}
    with contextlib.suppress(SetupError):
        picked["nvshmem"] = {"file": loader.nvshmem().__file__, "reason": loader.why_nvshmem_was_picked()}
    return picked


def _warnings() -> list[str]:
    """Lists what NVSHMEM's start would warn of. This needs no GPU, so it also shows on a login node."""
    try:
        obstacle, unknown = ibgda.build_obstacle(), ibgda.unknown_version_warning()
    except SetupError:
        return []
    outgrown = f"{obstacle.reason}. To restore IBGDA, {obstacle.fix}" if obstacle else None
    return [text for text in (outgrown, unknown) if text]


def _conflicts() -> list[dict[str, str]]:
    """Lists other distributions that install deep_ep/. The one installed last has overwritten some of the other's
    files.
    """
    owners = {
        (each.name.replace("_", "-"), each.version)
        for each in importlib.metadata.distributions()
        if any(line.startswith("deep_ep/") for line in (each.read_text("RECORD") or "").splitlines())
    }
    return [{"name": name, "version": version} for name, version in sorted(owners - {("deep-ep", __version__)})]


class _Features:
    """Each method raises SetupError unless its feature is available."""

    def __init__(self, facts: dict[str, Any], probe: Callable[[int], None] | None = None) -> None:
        self._facts, self._probe = facts, probe

    def installation(self) -> None:
        if conflicts := self._facts["conflicts"]:
            names = shlex.join(conflict["name"] for conflict in conflicts)
            raise SetupError(
                f"{names} also installs deep_ep/, so some files may be its own",
                f"remove both (pip uninstall {names} deep-ep), and install this one again",
            )

    def variables(self) -> None:
        if problems := self._facts["unusable_variables"]:
            raise SetupError(". ".join(problems.values()), f"correct or remove that (unset {' '.join(problems)})")

    def collective(self) -> None:
        if not torch.distributed.is_gloo_available():
            raise SetupError("this torch has no gloo", "install a build that has (pip install --force-reinstall torch)")

    def cuda(self) -> None:
        self._can_run(loader.core())

    def tma(self) -> None:
        self.cuda()
        if torch.cuda.get_device_capability() < (9, 0):
            raise SetupError("the GPU is older than sm90; the path without TMA is used", "use a Hopper GPU")
        if not loader.core().has_sm90_features:
            raise SetupError(
                "this build has no sm90 features",
                f"build with them ({remedies.rebuild(DISABLE_SM90_FEATURES=0, TORCH_CUDA_ARCH_LIST='')})",
            )

    def peer_access(self) -> None:
        self.cuda()
        if "DEEP_EP_PEER_ACCESS" not in self._facts["unusable_variables"] and not settings.peer_access():
            raise SetupError("DEEP_EP_PEER_ACCESS turns it off, so the kernels go through host memory", "unset it")
        for index, gpu in enumerate(gpus := self._facts["gpus"]):
            if len(gpu["peers"]) < len(gpus) - 1:
                raise SetupError(
                    f"GPU {index} cannot map all of the others, so with it the kernels go through host memory",
                    "choose connected GPUs with CUDA_VISIBLE_DEVICES (nvidia-smi topo -p2p r shows them)",
                )
        if self._probe is not None and len(gpus) > 1:
            self.variables()  # The test's ranks read them.
            self._probe(len(gpus))

    def nvshmem(self) -> None:
        module = loader.nvshmem()
        if len(remedies.nvshmem_packages()) > 1:
            raise SetupError(
                "nvidia-nvshmem-cu12 and nvidia-nvshmem-cu13 are both installed, and one has overwritten the other",
                f"keep only the one for CUDA {remedies.cuda_for_nvshmem()} ({remedies.reinstall_nvshmem()})",
            )
        world.nvshmem4py()
        self._can_run(module)

    def multi_node(self) -> None:
        self.nvshmem()
        nics.check()

    def ibgda(self) -> None:
        self.multi_node()
        if obstacle := ibgda.build_obstacle() or ibgda.machine_obstacle():
            raise obstacle

    def _can_run(self, module: Any) -> None:
        driver.check(module)
        if not self._facts["gpus"]:
            raise SetupError("torch finds no GPU", "check CUDA_VISIBLE_DEVICES (nvidia-smi lists the GPUs)")
        loader.load_kernels(module, torch.device("cuda", torch.cuda.current_device()))


def _availability(check: Callable[[], None]) -> dict[str, Any]:
    try:
        check()
    except SetupError as obstacle:
        return {"available": False, "reason": obstacle.reason, "fix": obstacle.fix}
    return {"available": True, "reason": None, "fix": None}


def diagnose(probe: Callable[[int], None] | None = None) -> dict[str, Any]:
    """`probe` tests peer access between that many GPUs. Without it, the driver's word is taken."""
    facts: dict[str, Any] = build_info() | {
        "python": platform.python_version(),
        "torch": {"version": str(torch.__version__), "cuda": torch.version.cuda},
        "driver": driver.describe(),
        "nvshmem": _nvshmem(),
        "gpus": _gpus(),
        "nics": [nic._asdict() for nic in nics.list_nics()],
        "ibgda_doorbell": ibgda.doorbell(),
        "conflicts": _conflicts(),
        "picked": _picked(),
        "warnings": _warnings(),
        "unusable_variables": variables.unusable(),
    }
    features = _Features(facts, probe)
    # A backend that DEEP_EP_BACKEND demands has no fallback. Each backend is also the name of a feature.
    if (backend := variables.demanded_backend()) and (reason := _availability(getattr(features, backend))["reason"]):
        facts["unusable_variables"]["DEEP_EP_BACKEND"] = f"DEEP_EP_BACKEND is {backend!r}, but {reason}"
    names = [name for name in vars(_Features) if not name.startswith("_")]
    return facts | {"features": {name: _availability(getattr(features, name)) for name in names}}
