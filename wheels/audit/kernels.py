"""The rules about a wheel's GPU code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wheels import variants
from wheels.audit.wheel import ProbeError, Wheel, cuobjdump

_REGISTERS_PER_PARTITION, _PARTITIONS = 16384, 4  # An SM has four partitions, and spreads its warps evenly over them.
_MAX_THREADS = 1024
# From sm90 on, a kernel's reported shared memory includes these reserved bytes, although the GPU's limit excludes them.
_RESERVED_SHARED_BYTES = 1024
_COPYING_KERNELS = ("dispatch", "combine")


class Kernel(NamedTuple):
    name: str
    symbol: str
    registers: int
    shared_bytes: int


def _full_name(name: str, symbol: str) -> str:
    """Low-latency dispatch and combine share their kernels' templates, and differ in the arguments of those."""
    operation = re.search(r"(Dispatch|Combine)(Send|Receive)", symbol)
    return f"{operation[1].lower()}_{name}" if operation else name


def _kernels(module: Path, target: variants.Target) -> list[Kernel]:
    usage = cuobjdump(module, "-res-usage", "-arch", f"sm_{target.number}")
    reserved = _RESERVED_SHARED_BYTES if target.major >= 9 else 0
    return [
        Kernel(_full_name(name, symbol), symbol, int(registers), max(int(shared) - reserved, 0))
        for symbol, name, registers, shared in re.findall(
            r"Function (_ZN7deep_ep\d+([a-z_]+)_kernel\w*):\s+REG:(\d+) STACK:\w+ SHARED:(\d+)", usage
        )
    ]


def has_exactly_its_architectures(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        targets = wheel.variant.targets_of(name)
        for kind, option, wanted in (
            ("machine code", "-lelf", targets),
            ("PTX", "-lptx", [t for t in targets if t.ptx]),
        ):
            found = sorted({f"sm{number}" for number in re.findall(r"\.sm_(\w+)\.", cuobjdump(path, option))})
            if found != (expected := sorted(target.sm for target in wanted)):
                yield f"{name} has {kind} for {found}, not {expected}"


def uses_tma_from_sm90(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        for target in filter(wheel.variant.uses_tma, wheel.variant.targets):
            copying = {each.symbol: each.name for each in _kernels(path, target) if each.name in _COPYING_KERNELS}
            if not copying:  # `launches_fit` reports missing kernels.
                continue
            listing = cuobjdump(path, "-sass", "-arch", f"sm_{target.number}", "-fun", ",".join(copying))
            with_tma = {code.split()[0] for code in listing.split("Function :")[1:] if "UBLKCP" in code}
            for symbol in sorted(copying.keys() - with_tma):
                yield f"{name}'s {copying[symbol]} kernel for {target.sm} has no TMA instruction"


def misfit(kernel: Kernel, launch: tuple[int, int, int], shared_limit: int) -> str | None:
    """Returns why a launch of (threads, dynamic shared bytes, blocks per SM) does not fit on the GPU, or None."""
    threads, shared_bytes, blocks = launch
    warps = -(-threads // 32) * blocks
    if threads > _MAX_THREADS:
        return f"is launched with {threads} threads"
    if -(-warps // _PARTITIONS) * 32 * (-(-kernel.registers // 8) * 8) > _REGISTERS_PER_PARTITION:
        return f"has {kernel.registers} registers, too many for {blocks} x {threads} threads"
    if (needed := (kernel.shared_bytes + shared_bytes) * blocks) > shared_limit:
        return f"needs {needed} bytes of shared memory, and the GPU has {shared_limit}"
    return None


def launches_fit(wheel: Wheel) -> Iterator[str]:
    for name, path in wheel.modules().items():
        for target in wheel.variant.targets:
            limit = (variants.TARGETS | variants.UNTESTED_TARGETS)[target.capability]
            try:
                launches = wheel.probe("launches", path, limit)
            except ProbeError as error:
                yield f"{name} does not give its launches for {target.sm}: {error}"
                continue
            kernels = _kernels(path, target)
            if (found := {kernel.name for kernel in kernels}) != set(launches):
                yield f"{name}'s kernels and launches for {target.sm} differ in {sorted(found ^ set(launches))}"
            for kernel in kernels:
                misfits = (misfit(kernel, launch, limit) for launch in launches.get(kernel.name, ()))
                if problem := next(filter(None, misfits), None):
                    yield f"{name}'s {kernel.name} kernel for {target.sm} {problem}"
