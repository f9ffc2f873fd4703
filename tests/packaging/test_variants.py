import pytest

from wheels import variants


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


@pytest.mark.parametrize(("text", "uses_tma"), [("1", False), (" True", False), ("0", True), ("OFF", True), ("", True)])
def test_switches_as_people_write_them(text, uses_tma):
    assert variants.from_environment({"DISABLE_SM90_FEATURES": text}).uses_tma == uses_tma


def test_other_switch_values_are_refused():
    with pytest.raises(ValueError, match="DISABLE_NVSHMEM is 'maybe'"):
        variants.from_environment({"DISABLE_NVSHMEM": "maybe"})


def test_each_row_has_its_own_environment_and_folder():
    rows = list(variants.VARIANTS.values())
    assert [variants.from_environment(row.environment()) for row in rows] == rows
    assert len({row.name for row in rows}) == len(rows)
