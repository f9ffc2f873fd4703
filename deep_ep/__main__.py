"""`python -m deep_ep`, which is the `deep-ep` command in a form that `torchrun` can start."""

import importlib.util
import runpy
import sys
from pathlib import Path


def _switch_to_installed_package() -> bool:
    """Makes the installed package importable in place of a clone in the current folder, if there are both.

    `python -m` searches the current folder first, and the sources that it finds in a clone have no compiled kernels.
    """
    if Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
        return False
    folder = sys.path.pop(0)
    clone = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "deep_ep"}
    installed = importlib.util.find_spec("deep_ep")
    if installed is not None and installed.origin is not None:  # A folder without an __init__.py has no origin.
        return True
    sys.path.insert(0, folder)
    sys.modules.update(clone)
    return False


if __name__ == "__main__":
    if _switch_to_installed_package():
        runpy.run_module("deep_ep", run_name="__main__", alter_sys=True)
    else:
        from deep_ep.cli import main

        sys.exit(main())
