import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from wheels import compiler, extension, toolchain

variant = extension.selected_variant(addon=True)
with extension.one_line_errors():
    build_requirements = toolchain.build_requirements(variant)

setup(
    version=compiler.VERSION,
    setup_requires=build_requirements,
    install_requires=toolchain.nvshmem_requirements(),
    **extension.setup_arguments(variant),
)
