"""The table of build variants, and the environment variables that select one."""

import json
import subprocess
import sys

import pytest

from wheels import compiler, variants


def targets(text):
    return " ".join(map(str, variants.from_environment({"TORCH_CUDA_ARCH_LIST": text}).targets))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "sm80 sm86 sm90+PTX"),
        ("8.0;9.0", "sm80 sm90"),
        ("8.0 8.6+PTX", "sm80 sm86+PTX"),
        ("8.0,9.0a", "sm80 sm90a"),
        ('"9.0; 8.0 + ptx;9.0;"\r\n', "sm80+PTX sm90"),
        ("Ampere", "sm80 sm86+PTX"),
        ("hopper;AMPERE", "sm80 sm86+PTX sm90+PTX"),
    ],
)
def test_architectures_as_people_write_them(text, expected):
    assert targets(text) == expected


@pytest.mark.parametrize("text", ["7.5", "8,0", "sm_90", "Volta"])
def test_other_architectures_are_refused(text):
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST has .*allowed are 8\.0"):
        targets(text)


@pytest.mark.parametrize(("text", "is_off"), [("1", False), (" True", False), ("0", True), ("OFF", True), ("", True)])
def test_switches_as_people_write_them(text, is_off):
    assert variants.from_environment({"DISABLE_SM90_FEATURES": text}).sm90_features == is_off
    assert ("nvshmem" in variants.from_environment({"DISABLE_NVSHMEM": text}).modules) == is_off


def test_other_switch_values_are_refused():
    with pytest.raises(ValueError, match="DISABLE_NVSHMEM is 'maybe'"):
        variants.from_environment({"DISABLE_NVSHMEM": "maybe"})


def test_each_row_has_its_own_environment_and_folder():
    rows = list(variants.VARIANTS.values())
    assert [variants.from_environment(row.environment(), row.is_addon) for row in rows] == rows
    assert len({row.name for row in rows}) == len(rows)


def test_the_github_matrix_has_both_kinds_for_every_target():
    rows = json.loads(subprocess.check_output([sys.executable, "-S", "-m", "wheels.variants"], cwd=compiler.ROOT))
    assert rows == [f"{kind}-sm{number}" for kind in ("base", "nvshmem") for number in (80, 86, 90)]


def test_a_new_target_is_one_line():
    source = (compiler.ROOT / "wheels/variants.py").read_text().replace("TARGETS = {", 'TARGETS = {"10.0": 1,', 1)
    program = source + "print(*RELEASED['base'].targets)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert '"base-sm100"' in output and '"nvshmem-sm100"' in output and output.endswith("sm80 sm86 sm90 sm100+PTX\n")


def test_cibuildwheel_builds_the_released_rows():
    tomllib = pytest.importorskip("tomllib")
    for name, row in variants.RELEASED.items():
        settings = tomllib.loads((compiler.ROOT / row.project / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
        assert variants.from_environment(settings.get("environment", {}), row.is_addon) == row
        assert f"wheels.audit {name}=" in settings["test-command"][0]


@pytest.mark.parametrize(
    ("row", "module", "gpus"),
    [
        ("base-sm80", "core", [80, 86, 90, 100]),
        ("base-sm80", "nvshmem", []),
        ("nvshmem-sm80", "nvshmem", [80, 86]),
        ("nvshmem-sm86", "core", [86, 90, 100]),
        ("nvshmem-sm90", "core", [90]),
    ],
)
def test_which_gpus_can_run_a_variant(row, module, gpus):
    assert [gpu for gpu in (0, 75, 80, 86, 90, 100) if variants.MATRIX[row].runs_on(module, *divmod(gpu, 10))] == gpus
