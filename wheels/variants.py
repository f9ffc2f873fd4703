"""The table of builds, and the environment variables that select one.

TORCH_CUDA_ARCH_LIST    the GPUs to compile for, written as for torch: "8.0;9.0", "8.0 8.6+PTX", "Ampere"
DISABLE_SM90_FEATURES   1 builds the path without TMA for every target
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

CAPABILITIES = ("8.0", "8.6", "8.7", "8.9", "9.0", "9.0a", "10.0", "10.0a", "10.3", "10.3a", "12.0", "12.0a", "12.1")
FAMILIES = {"ampere": "8.0 8.6+PTX", "ada": "8.9+PTX", "hopper": "9.0+PTX", "blackwell": "10.0 12.0+PTX"}
SWITCH_VALUES = {
    "1": True,
    "true": True,
    "on": True,
    "yes": True,
    "0": False,
    "false": False,
    "off": False,
    "no": False,
}


@dataclass(frozen=True)
class Target:
    capability: str  # As in CAPABILITIES.
    ptx: bool = False  # Also embed PTX, which the driver can compile for any newer GPU.

    @property
    def number(self) -> str:
        return self.capability.replace(".", "")

    @property
    def major(self) -> int:
        return int(self.capability.partition(".")[0])

    def __str__(self) -> str:
        return f"sm{self.number}{'+PTX' if self.ptx else ''}"


def parse_targets(text: str) -> tuple[Target, ...]:
    with_ptx: dict[str, bool] = {}
    for word in re.findall(r"[^\s;,\"']+", re.sub(r"\s*\+\s*", "+", text)):
        name = word.lower().removesuffix("+ptx")
        for part in FAMILIES.get(name, word).lower().split():
            capability = part.removesuffix("+ptx")
            if capability not in CAPABILITIES:
                allowed = ", ".join([*CAPABILITIES, *map(str.title, FAMILIES)])
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST has {word!r}; allowed are {allowed}, each with an optional +PTX"
                )
            with_ptx[capability] = with_ptx.get(capability, False) or capability != part
    return tuple(Target(capability, with_ptx[capability]) for capability in CAPABILITIES if capability in with_ptx)


def parse_switch(environment: Mapping[str, str], name: str) -> bool:
    text = environment.get(name, "").strip() or "0"
    if text.lower() not in SWITCH_VALUES:
        raise ValueError(f"{name} is {text!r}; allowed are {', '.join(SWITCH_VALUES)}")
    return SWITCH_VALUES[text.lower()]


@dataclass(frozen=True)
class Variant:
    targets: tuple[Target, ...]
    sm90_features: bool = True

    @property
    def uses_tma(self) -> bool:
        return self.sm90_features and any(target.major >= 9 for target in self.targets)

    @property
    def name(self) -> str:
        """Differs between any two variants."""
        return "-".join([*map(str, self.targets), *([] if self.sm90_features else ["no-tma"])]).lower()

    def environment(self) -> dict[str, str]:
        """The variables that select this variant."""
        return {
            "DISABLE_NVSHMEM": "1",
            "DISABLE_SM90_FEATURES": str(int(not self.sm90_features)),
            "TORCH_CUDA_ARCH_LIST": ";".join(t.capability + ("+PTX" if t.ptx else "") for t in self.targets),
        }


VARIANTS = {
    "base": Variant(parse_targets("8.0 8.6 9.0+PTX")),  # The default, and the released wheel.
    "base-sm80": Variant(parse_targets("8.0+PTX")),  # The PTX lets a newer GPU run, and so test, an older path.
    "base-sm86": Variant(parse_targets("8.6+PTX")),
    "base-sm90": Variant(parse_targets("9.0")),
}


def from_environment(environment: Mapping[str, str]) -> Variant:
    parse_switch(environment, "DISABLE_NVSHMEM")  # Only checked: no variant has NVSHMEM code.
    targets = parse_targets(environment.get("TORCH_CUDA_ARCH_LIST", "")) or VARIANTS["base"].targets
    return Variant(targets, sm90_features=not parse_switch(environment, "DISABLE_SM90_FEATURES"))
