"""The packages that a variant needs, to be built and to run."""

from __future__ import annotations

import platform

from wheels import machine, toolchain
from wheels.compiler import VERSION
from wheels.variants import ADDON_NVSHMEMS, NVSHMEM_RELEASES, OLDEST_DRIVERS, Variant

_OLDEST = NVSHMEM_RELEASES[0]


def _is_supported(nvshmem: str) -> bool:
    return toolchain.numbers(_OLDEST) <= toolchain.numbers(nvshmem) < (4,)


def _nvshmem_to_build_for(cuda: int) -> str:
    """Returns the version specifier of the NVSHMEM that a source build's one module is built for."""
    if requested := toolchain.requested_nvshmem():
        return f"=={requested}"
    installed = machine.installed_nvshmems()
    if cuda in installed and _is_supported(installed[cuda]):
        return f"=={installed[cuda]}"
    if not installed and machine.installed_version("torch"):
        # This torch has no NVSHMEM of its own, so the extra will bring the newest, unless the user's constraints say
        # otherwise. The range lets them apply here too.
        return f">={_OLDEST},<={ADDON_NVSHMEMS[-1]}"
    return f"=={_OLDEST}"  # Any torch may come, and only this version's module runs beside them all.


def for_building(variant: Variant) -> list[str]:
    """Returns the packages that an isolated build must install."""
    requirements = []
    if (cuda := toolchain.cuda_instead_of_fetching(variant)) is None:
        # The umbrella package keeps nvcc, NVVM and ptxas in step. CUDA 13.0 runs on the most drivers, but its headers
        # clash with those of glibc 2.42 and later.
        is_new_glibc = toolchain.numbers(platform.libc_ver()[1]) >= (2, 42)
        requirements.append(f"cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={'13.2.1' if is_new_glibc else '13.0.3'}")
    if "nvshmem" in variant.modules and not toolchain.setting("NVSHMEM_DIR"):
        major = cuda.major if cuda else toolchain.FETCHED_CUDA
        # The add-on needs several versions of NVSHMEM, which it fetches itself.
        requirements.append("pip" if variant.is_addon else f"nvidia-nvshmem-cu{major}{_nvshmem_to_build_for(major)}")
    return requirements


def for_nvshmem_module(cuda: int) -> list[str]:
    """Returns the nvshmem module's run-time requirements.

    They admit every NVSHMEM that we support, even one that is older than the module. torch pins NVSHMEM, so an
    installer would change torch to meet anything narrower.
    """
    return [f"nvshmem4py-cu{cuda}>=0.3.1", f"nvidia-nvshmem-cu{cuda}>={_OLDEST},<4"]


def _for_addon(cuda: int) -> list[str]:
    """PyPI refuses versions with a local label, so no upload there can meet this pin."""
    return [f"deep-ep-nvshmem=={VERSION}+cu{cuda}"]


def nvshmem_extras(variant: Variant) -> dict[str, list[str]]:
    """Returns the extras `nvshmem`, `nvshmem-cu12` and `nvshmem-cu13`.

    A build cannot see which extras were asked for, so the default one has the module and only lacks its library.
    """
    by_cuda = {major: _for_addon(major) for major in OLDEST_DRIVERS}
    installed = {} if variant.cuda else machine.installed_nvshmems()
    default = max(installed or OLDEST_DRIVERS)
    if "nvshmem" in variant.modules:
        default = toolchain.cuda_major(variant)
        by_cuda[default] = for_nvshmem_module(default)
    if not all(map(_is_supported, installed.values())) and (torch := machine.installed_version("torch")):
        # With this pin, an installer says that torch's NVSHMEM is too old. Without it, it would change torch.
        by_cuda = {major: [*names, f"torch=={torch}"] for major, names in by_cuda.items()}
    return {"nvshmem": by_cuda[default]} | {f"nvshmem-cu{major}": names for major, names in by_cuda.items()}
