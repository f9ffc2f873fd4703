import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from wheels import compiler, extension, requirements, toolchain

variant = extension.selected_variant(addon=True)
with extension.one_line_errors():
    build_requirements = requirements.for_building(variant)
cuda = toolchain.cuda_major(variant)

setup(
    version=f"{compiler.VERSION}+cu{cuda}",
    setup_requires=build_requirements,
    install_requires=requirements.for_nvshmem_module(cuda),
    **extension.setup_arguments(variant),
)
