"""Fetches packages that cannot be build requirements, because several versions of one are needed at once."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

DOWNLOADS = Path(__file__).resolve().parents[1] / "build" / "downloads"


def package(name: str, version: str) -> Path:
    """Returns a folder that has this package alone, as site-packages would. pip fetches it unless it is there."""
    folder = DOWNLOADS / f"{name}-{version}"
    if not folder.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as partial:  # An interrupted download must leave nothing.
            options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={partial}/package"]
            unconstrained = os.environ | {"PIP_CONSTRAINT": os.devnull}  # Nothing is installed into an environment.
            command = [sys.executable, "-m", "pip", "install", *options, f"{name}=={version}"]
            subprocess.run(command, env=unconstrained, check=True)
            if not folder.exists():  # Another build may have fetched it meanwhile.
                Path(partial, "package").rename(folder)
    return folder
