from setuptools import setup

from wheels import extension, page, requirements

variant = extension.selected_variant()

setup(
    install_requires=["torch>=2.5", "numpy"],
    extras_require={
        **requirements.nvshmem_extras(variant),
        "plot": ["matplotlib>=3.7"],
        "test": ["pytest>=8", "hypothesis>=6.100", "pybind11>=2.13,<4", "setuptools"],
    },
    project_urls=page.project_urls(),
    **extension.setup_arguments(variant),
)
