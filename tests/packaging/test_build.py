"""Objects are shared and never stale, and a bad setting stops a build before it compiles."""

import hashlib
import os
import re
import subprocess
import sys

import pytest

from wheels import compiler, page, toolchain, variants


def test_an_object_is_reused_exactly_when_its_inputs_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "OBJECTS", tmp_path / "objects")

    def build(folder, header="1", flag="-DB=1"):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        (folder / "a.hpp").write_text(f"#define A {header}\n")
        (folder / "a.cpp").write_text('#include "a.hpp"\nint value = A + 10 * B;\n')
        os.utime(folder / "a.hpp", (0, 0))
        result = compiler.compile_object(["g++"], [flag], [folder], folder / "a.cpp")
        return result, result.stat().st_mtime_ns

    first = build("one")
    assert build("another place") == first
    assert len({each[0].read_bytes() for each in (first, build("one", header="2"), build("one", flag="-DB=2"))}) == 3


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "7.5;8.0", "has '7.5'; allowed are 8.0, 8.6"),
        ("DISABLE_NVSHMEM", "maybe", "is 'maybe'; allowed are 1, true"),
        ("DEEP_EP_NVSHMEM_VERSION", "3.3.20", "allowed are releases 3.x.y from 3.4.5"),
        ("DEEP_EP_CUDA_MAJOR", "11", "is '11'; allowed are 12, 13"),
        ("CUDA_HOME", os.devnull, "has no nvcc; set CUDA_HOME"),
    ],
)
def test_a_bad_setting_is_one_line(name, value, message):
    program = "from wheels import backend; backend.get_requires_for_build_wheel()"
    options = {"cwd": compiler.ROOT, "env": os.environ | {name: value}, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", program], **options)
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_the_real_toolkit_is_found_to_work_unless_it_lacks_a_target():
    cuda = toolchain.Cuda.find(variant := variants.MATRIX["base-sm90"])
    assert toolchain.compile_error(cuda, variant) is None
    assert "compute_999" in toolchain.compile_error(cuda, variants.Variant((variants.Target("99.9"),)))


def test_the_page_links_every_file_with_its_checksum(tmp_path, monkeypatch):
    (tmp_path / "addon-1+cu13.whl").write_bytes(b"wheel")
    (tmp_path / "notes.txt").touch()
    link, digest = "addon-1%2Bcu13.whl", hashlib.sha256(b"wheel").hexdigest()
    for repository, start in (("", ""), ("Us/it", f"https://github.com/Us/it/releases/download/v{compiler.VERSION}/")):
        monkeypatch.setenv("RELEASE_REPOSITORY", repository)
        page.write(tmp_path)
        assert re.findall('href="(.*?)"', (tmp_path / "index.html").read_text()) == [f"{start}{link}#sha256={digest}"]
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=tmp_path, check=True)
    assert page.project_urls()["Release files"] == f"https://us.github.io/it/v{compiler.VERSION}/"
