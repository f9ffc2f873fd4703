"""The build backend: setuptools', plus build requirements that depend on the machine and the variant."""

from __future__ import annotations

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from wheels import extension, requirements

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    with extension.one_line_errors():
        return requirements.for_building(extension.selected_variant(before_fetching=True))


get_requires_for_build_editable = get_requires_for_build_wheel
