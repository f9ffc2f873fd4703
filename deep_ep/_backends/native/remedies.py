"""The commands that repair an installation, written for the installer and the source that this one came from.

None of them asks an index for `deep-ep`, which is another project's name there, and none changes torch by accident.
"""

from __future__ import annotations

import csv
import importlib.metadata
import json
import re
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import torch

from deep_ep.version import __version__

OLDEST_DRIVERS = {12: 525, 13: 580}  # The oldest driver for each major version of CUDA.
OLDEST_NVSHMEM = "3.4.5"
UNKNOWN_RELEASE = "dist"  # Stands for the release's files, since installers do not record what --find-links named.
_NVSHMEM_PACKAGES = [f"{name}-cu{major}" for name in ("nvidia-nvshmem", "nvshmem4py") for major in OLDEST_DRIVERS]


def distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _record(name: str) -> str:
    """Returns a file that the installer wrote about this package, or an empty string."""
    ours = distribution("deep-ep")
    return (ours.read_text(name) if ours else None) or ""


def _uses_uv() -> bool:
    return _record("INSTALLER").strip() == "uv"


def _pip(*arguments: str) -> str:
    return shlex.join(["uv"] * _uses_uv() + ["pip", *arguments])


def _origin() -> tuple[str, dict[str, Any]]:
    """Returns the path or URL that this package was installed from, and the installer's record of it.

    Both are empty if the package was found through --find-links.
    """
    record = json.loads(_record("direct_url.json") or "{}")
    url = record.get("url", "")
    if "vcs_info" in record:
        return f"{record['vcs_info']['vcs']}+{url}@{record['vcs_info']['commit_id']}", record
    return unquote(urlparse(url).path) if url.startswith("file:") else url, record


def _project_url(label: str) -> str | None:
    urls = re.findall(rf"^Project-URL: {label}, (\S+)", _record("METADATA"), re.MULTILINE)
    return urls[0] if urls else None


def _is_from_source() -> bool:
    origin, _ = _origin()
    return bool(origin) and not origin.endswith(".whl")


def _release_files() -> str:
    origin, _ = _origin()
    beside_the_wheel = origin.rpartition("/")[0] if origin.startswith("/") and origin.endswith(".whl") else None
    return _project_url("Release files") or beside_the_wheel or UNKNOWN_RELEASE


def rebuild(**variables: object) -> str:
    """Builds this version again from source, with these build variables."""
    origin, record = _origin()
    if not _is_from_source():
        origin = _project_url("Source archive") or f"{_release_files()}/deep_ep-{__version__}.tar.gz"
    editable = ["-e"] * record.get("dir_info", {}).get("editable", False)
    settings = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    return " ".join([*settings, _pip("install", "--force-reinstall", "--no-deps", "--no-cache-dir", *editable, origin)])


def install_torch(driver_cuda: int) -> str:
    """Installs a torch for a driver that runs this major version of CUDA. PyPI's have CUDA 13 from 2.11 on."""
    return _pip("install", "--force-reinstall", "torch<2.11" if driver_cuda == 12 else "torch")


def nvshmem_packages() -> dict[int, importlib.metadata.Distribution]:
    """Returns NVIDIA's installed packages of NVSHMEM's library, by their major version of CUDA."""
    return {major: found for major in OLDEST_DRIVERS if (found := distribution(f"nvidia-nvshmem-cu{major}"))}


def cuda_for_nvshmem() -> int:
    """Returns the major version of CUDA that NVSHMEM's packages should have here, which is torch's if it has one."""
    of_torch = [major for major in OLDEST_DRIVERS if str(torch.version.cuda).startswith(f"{major}.")]
    return max(of_torch or nvshmem_packages() or OLDEST_DRIVERS)


def _install_beside_torch(*arguments: str) -> str:
    """Naming torch makes the installer keep it, and with it any version of NVSHMEM that it pins."""
    return _pip("install", *arguments, f"torch=={torch.__version__.partition('+')[0]}")


def _library(cuda: int) -> str:
    return f"nvidia-nvshmem-cu{cuda}>={OLDEST_NVSHMEM},<4"


def replace_library(cuda: int) -> str:
    """Installs a supported NVSHMEM, even if torch pins another."""
    return _pip("install", _library(cuda))


def install_libraries(cuda: int) -> str:
    """Installs what an nvshmem module needs at run time."""
    return _install_beside_torch(f"nvshmem4py-cu{cuda}>=0.3.1", _library(cuda))


def install_nvshmem() -> str:
    """Installs the nvshmem module for torch's CUDA, and what it needs."""
    cuda = cuda_for_nvshmem()
    if _is_from_source():  # The libraries come first, so that the build sees which NVSHMEM to build for.
        return f"{install_libraries(cuda)} && {rebuild(DISABLE_NVSHMEM=0, DEEP_EP_CUDA_MAJOR=cuda)}"
    return install_addon()


def install_addon() -> str:
    return _install_beside_torch("-f", _release_files(), f"deep-ep-nvshmem=={__version__}+cu{cuda_for_nvshmem()}")


def restore_lost_files() -> str | None:
    """Reinstalls the packages of NVSHMEM that lack files, if there are any. Removing the other CUDA's causes that."""

    def lacks_files(package: importlib.metadata.Distribution) -> bool:
        rows = csv.reader((package.read_text("RECORD") or "").splitlines())
        return any(row and row[1] and not Path(str(package.locate_file(row[0]))).exists() for row in rows)

    pins = [
        f"{name}=={each.version}" for name in _NVSHMEM_PACKAGES if (each := distribution(name)) and lacks_files(each)
    ]
    return _pip("install", "--force-reinstall", "--no-deps", *pins) if pins else None


def reinstall_nvshmem() -> str:
    """Replaces all of NVSHMEM's packages. Those for CUDA 12 and 13 write the same files, so both must go first."""
    installed = filter(distribution, ["deep-ep-nvshmem", *_NVSHMEM_PACKAGES])
    removal = _pip("uninstall", *["-y"] * (not _uses_uv()), *installed)
    return f"{removal} && {install_nvshmem()}"
