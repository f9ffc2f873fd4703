"""In a clone, Python finds the source folder, which has no compiled kernels, before the installed package.

The slower cases, which run the demo, are in tests/test_clone.py.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import deep_ep
from tests.pool import PLATFORMS, Pool

SOURCES = Path(__file__).resolve().parents[2] / "deep_ep"


def make_clone(folder):
    """The parts of a fresh clone that matter to an import."""
    shutil.copytree(SOURCES, folder / "deep_ep", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (folder / "csrc").mkdir()
    return folder.resolve()


def python_in(clone, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": ""}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True, timeout=200)


def mark_commands(clone):
    """Makes the clone's commands exit with an error, so that a command which succeeds is the installed package's."""
    (clone / "deep_ep/tools/commands/__init__.py").write_text("raise SystemExit('the command of the clone ran')")
    return clone


def test_dash_m_runs_the_installed_package(tmp_path):
    result = python_in(mark_commands(make_clone(tmp_path)), "-m", "deep_ep", "doctor", "--json")
    assert result.returncode == 0, result.stderr
    modules = json.loads(result.stdout)["modules"]
    assert "core" in modules and modules == deep_ep.build_info()["modules"]


def test_an_import_that_needs_the_kernels_says_what_to_do(tmp_path):
    clone = make_clone(tmp_path)
    result = python_in(clone, "-c", "import deep_ep; deep_ep.Buffer.is_sm90_compiled()")
    assert result.returncode == 1
    error = result.stderr.splitlines()[-1]
    assert f"source folder {clone / 'deep_ep'}" in error and "pip install -e ." in error


def package_in_use(rank=None):
    return deep_ep.__file__, list(deep_ep.build_info()["modules"])


def test_the_tests_and_their_ranks_use_a_package_with_kernels():
    _, modules = ours = package_in_use()
    assert "core" in modules
    with Pool(1) as pool:
        assert pool.run(package_in_use, 1, PLATFORMS["collective_cpu"]) == [ours]
