"""The tests run on the installed package, not on the sources beside this folder."""

import sys
from pathlib import Path

# `python -m pytest` puts the current folder first on the path, where the repository would hide the installed package.
_ROOT = Path(__file__).resolve().parents[1]
sys.path.sort(key=lambda folder: Path(folder).resolve() == _ROOT)
