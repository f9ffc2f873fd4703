"""The table of build variants, and the environment variables that select one."""

import json
import subprocess
import sys

import pytest

from deep_ep._backends.native import remedies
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


@pytest.mark.parametrize("text", ["12", " 12.9\r", "cu12", "cu129", "CUDA 12", "12.x"])
def test_cuda_as_people_write_it(text):
    assert variants.from_environment({"DEEP_EP_CUDA_MAJOR": text}).cuda == 12


def test_each_row_has_its_own_environment_and_folder():
    rows = list(variants.VARIANTS.values())
    assert [variants.from_environment(row.environment(), row.is_addon) for row in rows] == rows
    assert len({row.name for row in rows}) == len(rows)


def test_the_github_matrix_has_both_kinds_for_every_target():
    rows = json.loads(subprocess.check_output([sys.executable, "-S", "-m", "wheels.variants"], cwd=compiler.ROOT))
    assert rows == [f"{kind}-sm{number}" for kind in ("base", "nvshmem") for number in (80, 86, 90)]


def test_a_new_target_is_one_line():
    source = (compiler.ROOT / "wheels/variants.py").read_text().replace("TARGETS = {", 'TARGETS = {"10.0": 1,', 1)
    program = source + "print(*SOURCE['source'].targets)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert '"base-sm100"' in output and '"nvshmem-sm100"' in output and output.endswith("sm80 sm86 sm90 sm100+PTX\n")


def test_the_release_has_a_base_wheel_for_old_drivers_and_an_addon_for_each_cuda():
    command = [sys.executable, "-S", "-m", "wheels.variants", "released"]
    rows = {row: variants.RELEASED[row] for row in json.loads(subprocess.check_output(command, cwd=compiler.ROOT))}
    assert {row: each.cuda for row, each in rows.items()} == {"base": 12, "addon-cu12": 12, "addon-cu13": 13}
    assert {" ".join(map(str, each.targets)) for each in rows.values()} == {"sm80 sm86 sm90 sm100 sm120+PTX"}


def test_the_packages_messages_agree_with_the_table():
    assert (variants.OLDEST_DRIVERS, variants.NVSHMEM_RELEASES[0]) == (remedies.OLDEST_DRIVERS, remedies.OLDEST_NVSHMEM)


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
