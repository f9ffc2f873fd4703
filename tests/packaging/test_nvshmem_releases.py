"""Beside each release of NVSHMEM's real library, the add-on's loader picks a module that loads and keeps IBGDA.

By default only the first release of each layout is fetched. `nox -s nvshmem_releases` sets ALL_NVSHMEM_RELEASES.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from deep_ep._backends.native import loader
from wheels import variants
from wheels.compiler import ROOT
from wheels.toolchain import Nvshmem

pytestmark = pytest.mark.skipif(loader.nvshmem_package() != "deep_ep_nvshmem", reason="needs the add-on")
MODULE_FOR = {release: layout[0] for layout in variants.NVSHMEM_LAYOUTS for release in layout}

# It loads the library first, as a torch that brings NVSHMEM does.
PROGRAM = """
import ctypes, json, os, sys, warnings
from pathlib import Path
ctypes.CDLL(sys.argv[1])
sys.path.append(sys.argv[3])
from tests.machine import Machine
from deep_ep._backends.native import loader
from deep_ep._bootstrap.nvshmem import ibgda
loader.nvshmem_library()
sys.setdlopenflags(os.RTLD_NOW)
warnings.simplefilter("error")
versions = loader.nvshmem_library_version(), loader.nvshmem().nvshmem_version
with Machine(Path(sys.argv[2])).with_connectx():
    print(json.dumps([*map(loader.dotted, versions), ibgda.choose(), ibgda.unknown_version_warning()]))
"""


def ibgda_state(nvshmem):
    """The version of the struct through which the library gives IBGDA's queues to the kernels."""
    header = next(nvshmem.include.rglob("nvshmem_common_ibgda.h")).read_text()
    return re.search(r"typedef nvshmemi_ibgda_device_state_(v\d+) nvshmemi_ibgda_device_state_t;", header)[1]


@pytest.mark.parametrize("release", MODULE_FOR if os.environ.get("ALL_NVSHMEM_RELEASES") else variants.ADDON_NVSHMEMS)
def test_beside_the_real_library(release, tmp_path):
    cuda = loader.nvshmem().cuda_version[0]
    library = Nvshmem.fetch(cuda, release)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, library.host_library, tmp_path, ROOT])
    assert json.loads(output) == [release, MODULE_FOR[release], True, None]
    assert ibgda_state(library) == ibgda_state(Nvshmem.fetch(cuda, MODULE_FOR[release]))


@pytest.mark.parametrize(("release", "built_for"), [*MODULE_FOR.items(), ("3.10.0", variants.ADDON_NVSHMEMS[-1])])
def test_the_choice_follows_the_librarys_version(monkeypatch, release, built_for):
    loader.nvshmem_library()
    monkeypatch.setattr(loader, "nvshmem_library_version", lambda: loader.numbers(release))
    monkeypatch.setattr(loader, "_import_nvshmem", lambda name, running: pytest.fail(name))
    with pytest.raises(pytest.fail.Exception, match=rf"^deep_ep_nvshmem\.v{built_for.replace('.', '_')}\._nvshmem$"):
        loader.nvshmem.__wrapped__()
