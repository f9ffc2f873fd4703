"""The rules about a wheel's files, links and interface."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from wheels.audit.wheel import Linkage, ProbeError, Wheel, nvshmem_of, probe
from wheels.compiler import NVSHMEM_LICENCE, ROOT
from wheels.variants import ADDON_NVSHMEMS

MAX_BASE_BYTES = 5_000_000
_NVSHMEM = re.compile("nvshmem", re.IGNORECASE)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def has_its_modules(wheel: Wheel) -> Iterator[str]:
    wanted = [f"nvshmem-{each}" for each in ADDON_NVSHMEMS] if wheel.variant.is_addon else list(wheel.variant.modules)
    if (found := sorted(wheel.modules())) != sorted(wanted):
        yield f"its native modules are {found}, not {wanted}"


def loads_with_immediate_binding(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        try:
            wheel.probe("load", path)
        except ProbeError as error:
            yield f"{name} does not load: {error}"


def is_built_as_named(wheel: Wheel) -> Iterator[str]:
    """Installers choose an add-on by the label of its version, and the loader chooses a module by its folder."""
    wanted = wheel.variant.cuda
    if wheel.variant.is_addon and not (version := wheel.distribution().version).endswith(f"+cu{wanted}"):
        yield f"its version is {version}, which does not end with +cu{wanted}"
    for name, path in wheel.modules().items():
        try:
            cuda, nvshmem = wheel.probe("versions", path)
        except ProbeError as error:
            yield f"{name} does not give its versions: {error}"
            continue
        if wanted not in (None, cuda):
            yield f"{name} was built with CUDA {cuda}, not {wanted}"
        if nvshmem_of(path) not in (None, nvshmem):
            yield f"{name} was built for NVSHMEM {nvshmem or 'none'}"


def pins_the_addon_safely(wheel: Wheel) -> Iterator[str]:
    """The add-on's name is free on PyPI, which refuses only versions with a local label."""
    for requirement in map(Requirement, wheel.distribution().requires or ()):
        if requirement.name == "deep-ep-nvshmem" and not re.fullmatch(r"==[^,]+\+cu\d+", str(requirement.specifier)):
            yield f"an upload to PyPI could satisfy {requirement}"


def base_has_no_nvshmem(wheel: Wheel) -> Iterator[str]:
    """The core module must be free of NVSHMEM in every wheel. A base wheel must not ship or require it either."""
    if core := wheel.modules().get("core"):
        if names := [name for name in itertools.chain(*Linkage.of(core)) if _NVSHMEM.search(name)]:
            yield f"core refers to NVSHMEM: {_some(names)}"
        elif re.search(rb"nvshmem[ix]?_", core.read_bytes()):
            yield "core has NVSHMEM code linked in"
    if "nvshmem" in wheel.variant.modules:
        return
    if files := sorted(name for name in wheel.files() if _NVSHMEM.search(name) and not name.endswith(".py")):
        yield f"a base wheel has NVSHMEM files: {_some(files)}"
    for requirement in map(Requirement, wheel.distribution().requires or ()):
        is_the_addon = requirement.name == "deep-ep-nvshmem" and str(requirement.marker).startswith('extra == "nvshmem')
        if _NVSHMEM.search(requirement.name) and not is_the_addon:
            yield f"a base wheel depends on {requirement}"


def links_neither_torch_nor_the_driver(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        if libraries := [each for each in Linkage.of(path).libraries if re.match("lib(torch|c10|cuda)", each)]:
            yield f"{name} links {_some(libraries)}"


def exports_no_nvshmem(wheel: Wheel) -> Iterator[str]:
    """torch also has a copy of NVSHMEM's device library, and the dynamic loader would bind both to the same symbols."""
    for name, path in wheel.modules().items():
        if symbols := [
            each for each in Linkage.of(path).exports if _NVSHMEM.search(each) and each != "PyInit__nvshmem"
        ]:
            yield f"{name} exports {_some(symbols)}"


def ships_nvidias_licence(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        if name != "core" and not path.with_name(NVSHMEM_LICENCE).exists():
            yield f"{name} has NVSHMEM code, but no {NVSHMEM_LICENCE}"


@functools.cache
def _common_interface() -> dict[str, str]:
    return probe("interface", ROOT)


def has_the_common_interface(wheel: Wheel) -> Iterator[str]:
    """Each variant is compared with the source tree, and so with all the others."""
    if wheel.variant.is_addon:
        return
    try:
        ours, common = probe("interface", wheel.root), _common_interface()
    except ProbeError as error:
        yield f"deep_ep does not import: {error}"
        return
    if names := sorted(name for name in {*ours, *common} if ours.get(name) != common.get(name)):
        yield f"its interface differs from the other variants' in {_some(names)}"


def is_small(wheel: Wheel) -> Iterator[str]:
    if "nvshmem" not in wheel.variant.modules and wheel.packed_bytes >= MAX_BASE_BYTES:
        yield f"it has {wheel.packed_bytes} bytes; a base wheel must have under {MAX_BASE_BYTES}"


def own_different_files(wheels: Sequence[Wheel]) -> Iterator[str]:
    for first, second in itertools.combinations(wheels, 2):
        shared = sorted(first.files() & second.files())
        if shared and first.distribution().name != second.distribution().name:
            yield f"{first.name} and {second.name} both own {_some(shared)}"
