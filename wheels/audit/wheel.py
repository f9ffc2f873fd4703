"""An unpacked wheel, and ways to look into its native modules."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from wheels.toolchain import Nvshmem
from wheels.variants import Variant


def nvshmem_of(module: Path) -> str | None:
    """Returns the version of NVSHMEM that a module's folder is named after, as the add-on's folders are."""
    folder = module.parent.name
    return folder[1:].replace("_", ".") if re.fullmatch(r"v\d+_\d+_\d+", folder) else None


@dataclass
class Wheel:
    name: str
    root: Path
    variant: Variant
    packed_bytes: int

    @classmethod
    def unpack(cls, file: Path, variant: Variant, folder: Path) -> Wheel:
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)
        return cls(file.name, folder, variant, file.stat().st_size)

    def files(self) -> set[str]:
        return {str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file()}

    def modules(self) -> dict[str, Path]:
        """Maps names to files. The add-on's names end with their folder's version of NVSHMEM, as in nvshmem-3.4.5."""
        return {
            path.name.partition(".")[0].lstrip("_") + (f"-{version}" if (version := nvshmem_of(path)) else ""): path
            for path in sorted(self.root.rglob("*.so"))
        }

    def probe(self, question: str, module: Path, *arguments: object) -> Any:
        """Probes a module. One of the add-on's is loaded beside the NVSHMEM that it is named for."""
        version, cuda = nvshmem_of(module), self.variant.cuda
        return probe(
            question, module, Nvshmem.fetch(cuda, version).host_library if version and cuda else "", *arguments
        )

    def distribution(self) -> importlib.metadata.Distribution:
        return importlib.metadata.Distribution.at(next(self.root.glob("*.dist-info")))


class Linkage(NamedTuple):
    libraries: list[str]
    imports: list[str]
    exports: list[str]

    @classmethod
    def of(cls, module: Path) -> Linkage:
        with module.open("rb") as file:
            elf = ELFFile(file)
            dynamic, symbols = elf.get_section_by_name(".dynamic"), elf.get_section_by_name(".dynsym")
            assert isinstance(dynamic, DynamicSection) and isinstance(symbols, SymbolTableSection)
            named = [
                (symbol.name, symbol["st_shndx"] == "SHN_UNDEF") for symbol in symbols.iter_symbols() if symbol.name
            ]
            return cls(
                [vars(tag)["needed"] for tag in dynamic.iter_tags("DT_NEEDED")],
                [name for name, undefined in named if undefined],
                [name for name, undefined in named if not undefined],
            )


def cuobjdump(module: Path, *options: str) -> str:
    """Returns cuobjdump's output, which is empty for a module that has no GPU code."""
    tools = Path(str(importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")))
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    result = subprocess.run([tools / "cuobjdump", *options, module], capture_output=True, text=True, env=environment)
    if "does not contain device code" not in result.stderr:
        result.check_returncode()
    return result.stdout


class ProbeError(Exception):
    pass


def probe(*arguments: object) -> Any:
    """Runs probe.py in a new process, where no library that is already loaded can supply a module's missing symbols."""
    command = [sys.executable, "-I", "-B", str(Path(__file__).with_name("probe.py")), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise ProbeError((result.stderr.splitlines() or [f"exit status {result.returncode}"])[-1])
    return json.loads(result.stdout)
