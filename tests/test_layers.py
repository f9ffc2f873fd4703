"""The package keeps its structure, and the lint that guards its layers can fail."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS, CYCLES = "Imports point down the layers", "No modules import each other in a cycle"


def test_at_most_ten_modules_lie_loose():
    modules = [path.name for path in (ROOT / "deep_ep").glob("*.py")]
    assert "__init__.py" in modules and len(modules) <= 10


def test_no_kernel_asks_whether_it_runs_across_nodes():
    """The types in csrc/modules/data_path.cuh hold that difference."""
    kernels = list((ROOT / "csrc/kernels").rglob("*.cuh"))
    assert kernels and not [path.name for path in kernels if re.search("kAcrossNodes|ACROSS_NODES", path.read_text())]


@pytest.mark.parametrize(
    ("planted", "broken"),
    [
        pytest.param({}, None, id="nothing"),
        pytest.param({"_common/a.py": "import deep_ep.buffer"}, LAYERS, id="upward import"),
        pytest.param(
            {"_common/a.py": "import deep_ep._common.b", "_common/b.py": "import deep_ep._common.a"}, CYCLES, id="cycle"
        ),
    ],
)
def test_the_lint_finds_what_is_planted(tmp_path, planted, broken):
    pytest.importorskip("importlinter")
    shutil.copytree(ROOT / "deep_ep", tmp_path / "deep_ep", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, source in planted.items():
        (tmp_path / "deep_ep" / name).write_text(source)

    # The command looks for the package in the current folder first.
    command = [Path(sysconfig.get_path("scripts"), "lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == (1 if broken else 0), result.stdout + result.stderr
    for line in [f"{broken} BROKEN"] if broken else [f"{LAYERS} KEPT", f"{CYCLES} KEPT"]:
        assert line in result.stdout
