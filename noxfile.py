"""`nox` builds the package, tests it and lints it. `nox -s gpu` runs the tests that need a GPU."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from wheels.variants import VARIANTS

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5"]


def install(session: nox.Session, variant: str) -> None:
    """Builds a wheel and installs it. The sources are under src/, so tests see only what was installed."""
    session.install(".[test]", env=VARIANTS[variant].environment(), silent=False)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and clang-format."""
    session.install(*LINTERS, "torch", "numpy", "nox", "pybind11", "types-setuptools")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("clang-format", "--dry-run", "--Werror", *map(str, Path("csrc").rglob("*.*")), log=False)


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite. Tests that need a GPU skip where there is none."""
    install(session, "base")
    session.run("pytest", *session.posargs)


@nox.session
@nox.parametrize("variant", ["base", "base-sm80"], ids=["base", "sm80"])
def gpu(session: nox.Session, variant: str) -> None:
    """The tests that need a GPU: on the released build, and on the sm80 path, which any newer GPU can run."""
    install(session, variant)
    session.run("pytest", "--gpu", *session.posargs)
