from setuptools import setup

from wheels import compiler, extension, toolchain

variant = extension.selected_variant()
has_module = "nvshmem" in variant.modules

setup(
    install_requires=["torch>=2.5", "numpy"],
    extras_require={
        # A build cannot see which extras were asked for, so the default one has the module and only lacks its library.
        "nvshmem": toolchain.nvshmem_requirements() if has_module else [f"deep-ep-nvshmem=={compiler.VERSION}"],
        "plot": ["matplotlib>=3.7"],
        "test": ["pytest>=8", "hypothesis>=6.100", "pybind11>=2.13,<4", "setuptools"],
    },
    **extension.setup_arguments(variant),
)
