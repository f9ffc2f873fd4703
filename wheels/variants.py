"""The table of builds, and the environment variables that select one.

TORCH_CUDA_ARCH_LIST    the GPUs to compile for, written as for torch: "8.0;9.0", "8.0 8.6+PTX", "Ampere"
DISABLE_SM90_FEATURES   1 builds the path without TMA for every target
DISABLE_NVSHMEM         1 leaves out the nvshmem module
DEEP_EP_CUDA_MAJOR      12 or 13 builds with that CUDA, whatever driver this machine has

setup.py, nox, cibuildwheel, the GitHub matrix and the audit all read this file.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

# The GPUs that we release for and test, each with its shared memory for one block. A new target is one more line.
TARGETS = {
    "8.0": 163 << 10,
    "8.6": 99 << 10,
    "9.0": 227 << 10,
}

# The GPUs that the released wheels also have code for. That code is compiled and audited, but has never run.
UNTESTED_TARGETS = {
    "10.0": 227 << 10,
    "12.0": 99 << 10,
}

# The major versions of CUDA that we build with, each with the oldest driver that runs it.
OLDEST_DRIVERS = {12: 525, 13: 580}

# The releases of NVSHMEM that we know, with one row for each layout of IBGDA's queues. A module runs on the release
# that it was built for and on every later one, but can use IBGDA only within its row. NVSHMEM does not check that.
NVSHMEM_LAYOUTS = (
    ("3.4.5",),
    ("3.5.19", "3.5.21", "3.6.5", "3.7.0", "3.7.1", "3.7.2", "3.8.0", "3.9.1"),
)
NVSHMEM_RELEASES = tuple(release for layout in NVSHMEM_LAYOUTS for release in layout)
ADDON_NVSHMEMS = tuple(layout[0] for layout in NVSHMEM_LAYOUTS)  # The add-on has one module for each of these.

# Further GPUs that a source build can be asked to compile for.
_OTHERS = ("8.7", "8.9", "9.0a", "10.0a", "10.3", "10.3a", "11.0", "12.0a", "12.1")
CAPABILITIES = sorted(
    {*TARGETS, *UNTESTED_TARGETS, *_OTHERS}, key=lambda capability: (float(capability.rstrip("a")), capability)
)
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
    capability: str  # One of CAPABILITIES.
    ptx: bool = False  # Also embed PTX, which the driver can compile for any newer GPU.

    @property
    def number(self) -> str:
        return self.capability.replace(".", "")

    @property
    def major(self) -> int:
        return int(self.capability.partition(".")[0])

    @property
    def sm(self) -> str:
        return f"sm{self.number}"

    def __str__(self) -> str:
        return f"{self.sm}{'+PTX' if self.ptx else ''}"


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


def parse_cuda_major(environment: Mapping[str, str]) -> int | None:
    if not (text := environment.get("DEEP_EP_CUDA_MAJOR", "").strip()):
        return None
    for major in OLDEST_DRIVERS:
        if re.fullmatch(rf"(cu|cuda ?)?{major}(\.?\d|\.x)?", text, re.IGNORECASE):
            return major
    raise ValueError(f"DEEP_EP_CUDA_MAJOR is {text!r}; allowed are {', '.join(map(str, OLDEST_DRIVERS))}")


@dataclass(frozen=True)
class Variant:
    targets: tuple[Target, ...]
    modules: tuple[str, ...] = ("core",)  # The native modules to build.
    sm90_features: bool = True
    cuda: int | None = None  # The major version of CUDA. None leaves it to the machine that builds.

    @property
    def is_addon(self) -> bool:
        """Whether this is the distribution `deep-ep-nvshmem`, which holds only nvshmem modules."""
        return "core" not in self.modules

    @property
    def project(self) -> str:
        """The folder to build, relative to the repository's root."""
        return "wheels/nvshmem" if self.is_addon else "."

    @property
    def package(self) -> str:
        return "deep_ep_nvshmem" if self.is_addon else "deep_ep"

    @property
    def name(self) -> str:
        """A name that is unique to this variant."""
        options = [*([] if self.sm90_features else ["no-tma"]), *([f"cu{self.cuda}"] if self.cuda else [])]
        return "-".join([*self.modules, *map(str, self.targets), *options]).lower()

    def uses_tma(self, target: Target) -> bool:
        return self.sm90_features and target.major >= 9

    def targets_of(self, module: str) -> tuple[Target, ...]:
        """Returns a module's targets. The nvshmem module has no PTX, as NVSHMEM's library cannot be linked as PTX."""
        return self.targets if module == "core" else tuple(Target(target.capability) for target in self.targets)

    def runs_on(self, module: str, major: int, minor: int) -> bool:
        """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
        gpu = 10 * major + minor
        return module in self.modules and any(
            int(t.number[:-1]) == gpu
            if t.number.endswith("a")
            else int(t.number) <= gpu and (t.ptx or t.major == major)
            for t in self.targets_of(module)
        )

    def environment(self) -> dict[str, str]:
        """The variables that select this variant."""
        return {
            "DEEP_EP_CUDA_MAJOR": str(self.cuda or ""),
            "DISABLE_NVSHMEM": str(int("nvshmem" not in self.modules)),
            "DISABLE_SM90_FEATURES": str(int(not self.sm90_features)),
            "TORCH_CUDA_ARCH_LIST": ";".join(t.capability + ("+PTX" if t.ptx else "") for t in self.targets),
        }


def _with_newest_as_ptx(capabilities: Mapping[str, int]) -> tuple[Target, ...]:
    return parse_targets(" ".join(capabilities) + f" {max(capabilities, key=float)}+PTX")


_NEWEST = max(TARGETS, key=float)
_TESTED, _ALL = _with_newest_as_ptx(TARGETS), _with_newest_as_ptx(TARGETS | UNTESTED_TARGETS)

# The variants that CI builds have one target each. Their PTX lets a newer GPU run, and so test, an older GPU's code.
MATRIX = {
    f"{kind}-{Target(capability).sm}": Variant((Target(capability, ptx=capability != _NEWEST),), modules)
    for kind, modules in (("base", ("core",)), ("nvshmem", ("core", "nvshmem")))
    for capability in TARGETS
}
# The base wheel has the oldest CUDA, which runs on the most drivers. An add-on must have the CUDA of NVSHMEM's library.
RELEASED = {"base": Variant(_ALL, cuda=min(OLDEST_DRIVERS))} | {
    f"addon-cu{major}": Variant(_ALL, ("nvshmem",), cuda=major) for major in OLDEST_DRIVERS
}
# The released wheels with only one target, for tests in which the GPU code does not matter.
SAMPLES = {f"sample-{row}": replace(variant, targets=(Target(_NEWEST),)) for row, variant in RELEASED.items()}
# What `pip install .` builds on a machine with no GPU, by default and with DISABLE_NVSHMEM=1.
SOURCE = {"source": Variant(_TESTED, ("core", "nvshmem")), "source-base": Variant(_TESTED)}
VARIANTS = MATRIX | RELEASED | SAMPLES | SOURCE


def from_environment(environment: Mapping[str, str], addon: bool = False) -> Variant:
    targets = parse_targets(environment.get("TORCH_CUDA_ARCH_LIST", "")) or _TESTED
    modules = ("core",) if parse_switch(environment, "DISABLE_NVSHMEM") else ("core", "nvshmem")
    sm90_features = not parse_switch(environment, "DISABLE_SM90_FEATURES")
    return Variant(targets, ("nvshmem",) if addon else modules, sm90_features, parse_cuda_major(environment))


if __name__ == "__main__":
    print(json.dumps(list(RELEASED if sys.argv[1:] == ["released"] else MATRIX)))
