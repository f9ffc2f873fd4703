"""The rules that keep a released wheel for CUDA 12 running on the oldest driver for CUDA 12.

A driver runs machine code from any later toolkit of its own major version, as long as the code uses nothing newer than
the driver. These rules look for the ways in which it might.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from wheels import download, variants
from wheels.audit.wheel import Wheel, cuobjdump
from wheels.compiler import CSRC

DRIVER = variants.OLDEST_DRIVERS[12]
RUNTIME_OF_THE_DRIVER = ("nvidia-cuda-runtime-cu12", "12.0.107")  # Its headers declare all that the driver offers.
NEWEST_GPU = 90  # The driver knows no later GPU, so code for those never meets it.

_MAX_PARAMETER_BYTES = 4096  # Larger parameters need driver 530.
_PARAMETERS_START = {8: 352, 9: 528}  # Where a kernel's parameters start in its constant bank, by the GPU's generation.
_FATBIN_MAGIC = 0xBA55ED50
_ZSTD = 0x8000  # An entry's flag for what nvcc's --compress-mode=size and =balance use. It needs driver 550.


class _Entry(NamedTuple):
    sm: int
    flags: int


def _fatbin_entries(module: Path) -> Iterator[_Entry]:
    """Yields each piece of GPU code that the driver is given. cuobjdump does not say how one is compressed."""
    with module.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        data = section.data() if section else b""
    end = 0
    while (start := data.find(struct.pack("<I", _FATBIN_MAGIC), end)) >= 0:
        header_bytes, size = struct.unpack_from("<HQ", data, start + 6)
        position, end = start + header_bytes, start + header_bytes + size
        while position < end:
            header_bytes, size, sm, flags = struct.unpack_from("<4xIQ12xI8xQ", data, position)
            yield _Entry(sm, flags)
            position += header_bytes + size


def _modules(wheel: Wheel) -> dict[str, Path]:
    """Returns the modules that these rules are about. Only a row that names CUDA 12 promises the driver."""
    return wheel.modules() if wheel.variant.cuda == 12 else {}


def is_readable(wheel: Wheel) -> Iterator[str]:
    for name, path in _modules(wheel).items():
        for sm in sorted({each.sm for each in _fatbin_entries(path) if each.flags & _ZSTD and each.sm <= NEWEST_GPU}):
            yield f"{name}'s code for sm{sm} is compressed in a way that driver {DRIVER} cannot read"


def needs_no_ptx(wheel: Wheel) -> Iterator[str]:
    """A driver cannot compile PTX from a later toolkit, so each GPU that the PTX serves also needs machine code."""
    for name, path in _modules(wheel).items():
        code, ptx = ([*map(int, re.findall(r"\.sm_(\d+)", cuobjdump(path, each)))] for each in ("-lelf", "-lptx"))
        for gpu in (int(each.replace(".", "")) for each in variants.CAPABILITIES if not each.endswith("a")):
            has_code = any(sm // 10 == gpu // 10 and sm <= gpu for sm in code)
            if gpu <= NEWEST_GPU and not has_code and any(sm <= gpu for sm in ptx):
                yield f"{name} has only PTX for sm{gpu}, which driver {DRIVER} cannot compile"


def has_small_parameters(wheel: Wheel) -> Iterator[str]:
    for name, path in _modules(wheel).items():
        for target in (each for each in wheel.variant.targets if each.major in _PARAMETERS_START):
            usage = cuobjdump(path, "-res-usage", "-arch", f"sm_{target.number}")
            for symbol, constant in re.findall(r"Function (\w+):\s+REG.*CONSTANT\[0\]:(\d+)", usage):
                if (size := int(constant) - _PARAMETERS_START[target.major]) > _MAX_PARAMETER_BYTES:
                    yield f"{name}'s {symbol} has {size} bytes of parameters, more than driver {DRIVER} can pass"


def _cuda_names(text: str) -> set[str]:
    return set(re.findall(r"\b(?:cuda[A-Z]|cu[A-Z]|CU_)\w+", re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)))


@functools.cache
def _names_of_the_driver() -> set[str]:
    headers = download.package(*RUNTIME_OF_THE_DRIVER).rglob("*.h")
    return {name for header in headers for name in _cuda_names(header.read_text(errors="replace"))}


def calls_nothing_newer(wheel: Wheel) -> Iterator[str]:
    """This reads the sources, since attributes and flags are only numbers in a module, and the runtime is linked in."""
    for source in sorted(CSRC.rglob("*.*")) if _modules(wheel) else ():
        for name in sorted(_cuda_names(source.read_text()) - _names_of_the_driver()):
            yield f"{source.relative_to(CSRC)} uses {name}, which driver {DRIVER} lacks"
