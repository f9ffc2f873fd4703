"""The installed package is the variant that was asked for, and is cheap to import."""

import os
import subprocess
import sys

import deep_ep
from deep_ep._backends.native import loader
from wheels import variants


def test_build_info_describes_the_modules():
    info = deep_ep.build_info()
    assert info["version"] == deep_ep.__version__ and info["variant"] in ("base", "nvshmem")
    assert list(info["modules"]) == {"base": ["core"], "nvshmem": ["core", "nvshmem"]}[info["variant"]]
    for name, module in info["modules"].items():
        assert module["version"] == deep_ep.__version__
        if name == "core" or loader.nvshmem_package() == "deep_ep":  # The add-on's targets are its own.
            targets = variants.from_environment(os.environ).targets_of(name)
            if os.environ.get("TORCH_CUDA_ARCH_LIST"):
                assert module["architectures"] == [target.sm for target in targets]
                assert module["ptx"] == [target.sm for target in targets if target.ptx]
            else:  # A released wheel has more, and so has a source build on a later GPU.
                assert set(module["architectures"]) >= {target.sm for target in targets}
        assert (module["nvshmem"] is None) == (name == "core")


def test_disable_nvshmem_decides_what_the_package_holds():
    if "DISABLE_NVSHMEM" in os.environ and loader.nvshmem_package() != "deep_ep_nvshmem":
        assert tuple(deep_ep.build_info()["modules"]) == variants.from_environment(os.environ).modules
    assert all(hasattr(deep_ep, name) for name in deep_ep.__all__)


def test_the_import_is_quick_and_loads_nothing_native():
    program = """
import sys, time, torch
start = time.process_time()
import deep_ep
print(time.process_time() - start)
assert not [name for name in sys.modules if name.startswith("nvshmem") or name.endswith(("._core", "._nvshmem"))
            and not name.startswith("numpy")]
"""
    seconds = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3)]
    assert min(seconds) < 0.1
