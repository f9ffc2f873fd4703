"""Every rule of the audit passes on a copy of the installed package, and fails once the copy breaks that rule."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import deep_ep
from deep_ep._backends.native import loader
from wheels import compiler, toolchain, variants

pytest.importorskip("elftools", reason="needs the audit dependency group")
from wheels import audit
from wheels.audit import driver, kernels, package
from wheels.audit.wheel import Wheel, probe

MODULE = """
#include <Python.h>
extern "C" int nvshmem_my_pe();
static PyObject* update_mask(PyObject*, PyObject*) { return PyLong_FromLong(%s); }
static PyMethodDef methods[] = {{"low_latency_update_mask_buffer", update_mask, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods};
PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&definition); }
"""
# This kernel keeps 96 values in registers.
GREEDY_KERNEL = """
namespace deep_ep {
__global__ void dispatch_kernel(volatile float* data) {
  float values[96];
  for (int i = 0; i < 96; ++i) values[i] = data[i];
  for (int i = 0; i < 96; ++i) data[i] = values[95 - i];
}
}
"""
SM90 = "-gencode=arch=compute_90,code=sm_90"


def describe(root, name, *requirements):
    (folder := root / f"{name.replace('-', '_')}-1.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(
        "".join([f"Name: {name}\nVersion: 1\n", *(f"Requires-Dist: {each}\n" for each in requirements)])
    )


@pytest.fixture
def wheel(tmp_path):
    """A base wheel, unpacked."""
    root, unwanted = tmp_path / "wheel", shutil.ignore_patterns("_nvshmem.*", "NVSHMEM*", "__pycache__")
    shutil.copytree(Path(deep_ep.__file__).parent, root / "deep_ep", ignore=unwanted)
    describe(root, "deep-ep", "torch", 'deep-ep-nvshmem==1+cu12; extra == "nvshmem-cu12"')
    targets = re.sub(r"sm(\d+)(\d)", r"\1.\2", loader.core().architectures)
    return Wheel(
        "base.whl", root, variants.Variant(variants.parse_targets(targets), cuda=loader.core().cuda_version[0]), 1
    )


def replace_kernels(wheel, source, *flags):
    """Puts one file's GPU code in place of the core module. The wheel then claims to be the released one for sm90."""
    (file := wheel.root.with_name("kernels.cu")).write_text(source)
    wheel.variant = variants.SAMPLES["sample-base"]
    nvcc = toolchain.Cuda.find(variants.MATRIX["base-sm90"]).nvcc
    subprocess.run([nvcc, *flags, "-c", file, "-o", wheel.modules()["core"]], check=True)


def replace_core(wheel, source, *flags):
    command = ["g++", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc++", "-", "-xnone", *flags]
    subprocess.run([*command, "-o", wheel.modules()["core"]], input=source, text=True, check=True)


def problems(rule, wheel):
    assert rule in audit.RULES
    return "\n".join(rule(wheel))


def run_audit(wheel, row):
    with zipfile.ZipFile(file := wheel.root.with_name("packed.whl"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in wheel.files():
            archive.write(wheel.root / name, name)
    command = [sys.executable, "-m", "wheels.audit", f"{row}={file}"]
    return subprocess.run(command, cwd=compiler.ROOT, capture_output=True, text=True)


def test_the_installed_package_passes(wheel):
    assert audit.audit([wheel]) == []


def test_upstreams_fault_a_mask_function_that_needs_nvshmem(wheel):
    replace_core(wheel, MODULE % "0")
    assert not problems(package.loads_with_immediate_binding, wheel)
    replace_core(wheel, MODULE % "nvshmem_my_pe()", "-Wl,-z,lazy")
    result = run_audit(wheel, "base")
    assert result.returncode == 1
    assert (
        "undefined symbol: nvshmem_my_pe" in result.stderr and "core refers to NVSHMEM: nvshmem_my_pe" in result.stderr
    )


def test_an_unknown_variant_is_refused(wheel):
    result = run_audit(wheel, "sm80")
    assert result.returncode == 2 and "'sm80' is not in the table, which has base-sm80" in result.stderr


def test_nvshmem_in_a_base_wheel(wheel):
    (wheel.root / "deep_ep/_nvshmem.so").write_bytes(b"")
    describe(wheel.root, "deep-ep", "deep-ep-nvshmem", 'nvshmem4py-cu13; extra == "nvshmem"')
    replace_core(wheel, MODULE % '*(volatile char*)"nvshmemi_device_state"')
    found = problems(package.base_has_no_nvshmem, wheel)
    for text in ("code linked in", "files: deep_ep/_nvshmem.so", "depends on deep-ep-nvshmem", "depends on nvshmem4py"):
        assert text in found
    assert "['core', 'nvshmem'], not ['core']" in problems(package.has_its_modules, wheel)
    assert "no NVSHMEM-LICENSE.txt" in problems(package.ships_nvidias_licence, wheel)


@pytest.mark.parametrize("library", ["libtorch_cpu.so", "libc10.so", "libcuda.so.1"])
def test_a_forbidden_link(wheel, tmp_path, library):
    subprocess.run(
        ["g++", "-shared", "-xc++", os.devnull, f"-Wl,-soname,{library}", "-o", tmp_path / library], check=True
    )
    replace_core(wheel, MODULE % "0", "-Wl,--no-as-needed", tmp_path / library)
    assert problems(package.links_neither_torch_nor_the_driver, wheel) == f"core links {library}"


def test_an_exported_nvshmem_symbol(wheel):
    replace_core(wheel, MODULE % "0" + 'extern "C" void nvshmemi_init_thread() {}')
    assert problems(package.exports_no_nvshmem, wheel) == "core exports nvshmemi_init_thread"


def test_a_missing_or_extra_architecture(wheel):
    built = wheel.variant.targets
    for claimed in (built[1:], (*built, variants.Target("12.1"))):
        wheel.variant = variants.Variant(claimed)
        assert "core has machine code for" in problems(kernels.has_exactly_its_architectures, wheel)
    wheel.variant = variants.Variant(tuple(variants.Target(each.capability, not each.ptx) for each in built))
    assert problems(kernels.has_exactly_its_architectures, wheel).startswith("core has PTX for")


def test_a_kernel_without_tma_and_with_too_many_registers(wheel):
    launches = wheel.probe("launches", wheel.modules()["core"], variants.TARGETS["9.0"])
    wheel.probe = lambda *_: launches
    replace_kernels(wheel, GREEDY_KERNEL, SM90)

    assert problems(kernels.uses_tma_from_sm90, wheel) == "core's dispatch kernel for sm90 has no TMA instruction"
    found = problems(kernels.launches_fit, wheel)
    assert (
        "registers, too many for 1 x" in found
        and "kernels and launches for sm90 differ in ['add', 'break_off'" in found
    )


def test_a_launch_that_needs_too_much_shared_memory(wheel, monkeypatch):
    wheel.variant = variants.Variant(wheel.variant.targets[:1])
    monkeypatch.setitem(variants.TARGETS, wheel.variant.targets[0].capability, 64 << 10)
    assert "dispatch_send kernel" in (found := problems(kernels.launches_fit, wheel)) and "the GPU has 65536" in found
    assert kernels.misfit(kernels.Kernel("any", "", 8, 0), (1056, 0, 1), 1) == "is launched with 1056 threads"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("Buffer.low_latency_clean_mask_buffer = lambda self, extra: None", "Buffer.low_latency_clean_mask_buffer"),
        ("__all__.remove('topk_idx_t')", "deep_ep.topk_idx_t"),
    ],
)
def test_an_interface_that_differs(wheel, change, name):
    with (wheel.root / "deep_ep/__init__.py").open("a") as file:
        file.write(change)
    assert problems(package.has_the_common_interface, wheel).endswith(name)


def test_code_that_the_oldest_driver_cannot_read(wheel):
    replace_kernels(wheel, GREEDY_KERNEL, SM90, "-Xfatbin=-compress-all", "--compress-mode=speed")
    assert not problems(driver.is_readable, wheel)
    replace_kernels(wheel, GREEDY_KERNEL, SM90, "-Xfatbin=-compress-all", "--compress-mode=size")
    assert "code for sm90 is compressed in a way that driver 525 cannot read" in problems(driver.is_readable, wheel)


def test_a_gpu_that_the_oldest_driver_would_compile_for(wheel):
    replace_kernels(wheel, GREEDY_KERNEL, "-gencode=arch=compute_86,code=[sm_86,compute_86]")
    assert problems(driver.needs_no_ptx, wheel) == "core has only PTX for sm90, which driver 525 cannot compile"


@pytest.mark.parametrize("target", ["8.0", "9.0"])
def test_parameters_that_the_oldest_driver_cannot_pass(wheel, target):
    source = """
    template <int n> struct Bytes { char bytes[n]; };
    extern "C" __global__ void fits(Bytes<4096>) {}
    extern "C" __global__ void large(Bytes<4104>) {}
    """
    replace_kernels(wheel, source, f"-arch=sm_{target.replace('.', '')}")
    wheel.variant = variants.Variant(variants.parse_targets(target), cuda=12)
    expected = "core's large has 4104 bytes of parameters, more than driver 525 can pass"
    assert problems(driver.has_small_parameters, wheel) == expected


def test_a_call_that_the_oldest_driver_lacks(wheel, tmp_path, monkeypatch):
    (sources := tmp_path / "csrc").mkdir()
    (sources / "new.cpp").write_text("cudaMalloc(); cudaStreamGetDevice();  // Not cudaMemcpyBatchAsync.")
    monkeypatch.setattr(driver, "CSRC", sources)
    wheel.variant = variants.RELEASED["base"]
    assert problems(driver.calls_nothing_newer, wheel) == "new.cpp uses cudaStreamGetDevice, which driver 525 lacks"


@pytest.mark.parametrize("pin", ["", "==1.4.0", ">=1.4.0"])
def test_a_pin_that_an_upload_could_satisfy(wheel, pin):
    describe(wheel.root, "deep-ep", f'deep-ep-nvshmem{pin}; extra == "nvshmem"')
    assert problems(package.pins_the_addon_safely, wheel).startswith("an upload to PyPI could satisfy deep-ep-nvshmem")


def test_a_wheel_that_is_not_what_its_names_say(wheel):
    built = wheel.variant.cuda
    other = next(major for major in variants.OLDEST_DRIVERS if major != built)
    (folder := wheel.root / "v3_4_5").mkdir()
    shutil.move(wheel.modules()["core"], folder)
    wheel.variant = variants.RELEASED[f"addon-cu{other}"]
    wheel.probe = lambda question, module: probe(question, module, "")
    assert problems(package.is_built_as_named, wheel).splitlines() == [
        f"its version is 1, which does not end with +cu{other}",
        f"core-3.4.5 was built with CUDA {built}, not {other}",
        "core-3.4.5 was built for NVSHMEM none",
    ]
    assert "not ['nvshmem-3.4.5', 'nvshmem-3.5.19']" in problems(package.has_its_modules, wheel)


def test_a_base_wheel_that_is_too_large(wheel):
    wheel.packed_bytes = 5_000_000
    assert "must have under 5000000" in problems(package.is_small, wheel)


def test_two_distributions_that_own_one_file(wheel, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "RULES", ())
    addon = Wheel("addon.whl", tmp_path / "addon", variants.RELEASED["addon-cu13"], 1)
    describe(addon.root, "deep-ep-nvshmem")
    assert audit.audit([wheel, addon]) == []
    (addon.root / "deep_ep").mkdir()
    (addon.root / "deep_ep/__init__.py").touch()
    assert audit.audit([wheel, addon]) == ["base.whl and addon.whl both own deep_ep/__init__.py"]
