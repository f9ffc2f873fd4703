"""Checks that wheels are what their rows of the table say. It needs torch and the `audit` dependency group."""

from __future__ import annotations

from collections.abc import Sequence

from wheels.audit import driver, kernels, package
from wheels.audit.wheel import Wheel

# Each rule yields a message for each problem that it finds in one wheel.
RULES = (
    package.has_its_modules,
    package.loads_with_immediate_binding,
    package.is_built_as_named,
    package.base_has_no_nvshmem,
    package.pins_the_addon_safely,
    package.links_neither_torch_nor_the_driver,
    package.exports_no_nvshmem,
    package.ships_nvidias_licence,
    package.has_the_common_interface,
    package.is_small,
    kernels.has_exactly_its_architectures,
    kernels.uses_tma_from_sm90,
    kernels.launches_fit,
    driver.is_readable,
    driver.needs_no_ptx,
    driver.has_small_parameters,
    driver.calls_nothing_newer,
)


def audit(wheels: Sequence[Wheel]) -> list[str]:
    problems = [f"{wheel.name}: {problem}" for wheel in wheels for rule in RULES for problem in rule(wheel)]
    return problems + list(package.own_different_files(wheels))
