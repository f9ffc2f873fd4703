"""`nox` lints, and builds, audits and tests every variant. `nox -l` lists the sessions."""

import dataclasses
import fcntl
import json
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT))
from wheels import toolchain  # noqa: E402
from wheels.variants import MATRIX, RELEASED, VARIANTS, Variant  # noqa: E402

nox.needs_version = ">=2026.10.20"
nox.options.sessions = ["lint", "variant", "tests"]

IMPORT_LINTER = "import-linter==2.18"
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5", IMPORT_LINTER]
AUDIT = nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), "audit")
OLDEST_TORCH = "2.5.1"
NEWEST_NVSHMEM = "3.8.0"
CUDA_12 = ["cuda-nvcc-impl=12.9", "cuda-cudart-static=12.9"]  # On conda-forge. PyPI has no compiler for CUDA 12.

# Hopper can run all four, and so test both paths of both modules.
GPU_BUILDS = {
    "base": VARIANTS["base"],
    "sm80": VARIANTS["base-sm80"],
    "nvshmem": VARIANTS["source"],
    "nvshmem-no-tma": dataclasses.replace(VARIANTS["source"], sm90_features=False),
}


def build(session: nox.Session, variant: Variant) -> Path:
    """Builds a wheel in a folder of its own, since all variants of a distribution have the same file name."""
    folder = Path(session.create_tmp(), variant.name).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    session.install("pip")  # A backend such as uv makes environments without.
    command = ["python", "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", ROOT / variant.project]
    with Path(__file__).open() as lock:  # Under --parallel, since setuptools writes its metadata into the tree.
        fcntl.flock(lock, fcntl.LOCK_EX)
        session.run(*map(str, command), env=variant.environment())
    return next(folder.glob("*.whl"))


def install(session: nox.Session, wheel: Path, *addon: Path, nvshmem: bool) -> None:
    session.install(f"{wheel}[test{',nvshmem' * nvshmem}]", *map(str, addon), *AUDIT)


def install_callers(session: nox.Session) -> None:
    """Installs the frameworks that tests call. They load one file of megatron-core, and none of its requirements."""
    session.install("transformers>=5,<6")
    session.env["PYTHONPATH"] = folder = str(Path(session.create_tmp(), "megatron").resolve())
    options = ["--no-deps", "--python-version=3.12", "--ignore-requires-python", "--only-binary=:all:", "--upgrade"]
    session.run("python", "-m", "pip", "install", "--quiet", *options, f"--target={folder}", "megatron-core==0.21.0")


def audit(session: nox.Session, wheels: dict[str, Path]) -> None:
    session.run("python", "-m", "wheels.audit", *(f"{row}={wheel}" for row, wheel in wheels.items()))


def ask(session: nox.Session, program: str) -> str:
    """What a program prints. It runs outside the tree, where it imports the installed package."""
    with session.chdir(session.create_tmp()):
        return str(session.run("python", "-c", program, silent=True, stderr=None)).strip()


def expect_build(session: nox.Session, module: str, part: str, version: str) -> None:
    built = ask(session, f"import deep_ep; print(deep_ep.build_info()['modules'][{module!r}][{part!r}])")
    if built != version:
        session.error(f"the {module} module was built with {part} {built}, not {version}")


def pytest(session: nox.Session, variant: Variant, folder: str, *options: str) -> None:
    """Runs tests from outside the tree, so that only the installed package can be found."""
    with session.chdir(session.create_tmp()):
        session.run("pytest", str(ROOT / folder), *options, *session.posargs, env=variant.environment())


def run_linters(session: nox.Session) -> None:
    session.install(*LINTERS, "torch", "numpy", "matplotlib", "nox", "pybind11", "types-setuptools", "pyelftools")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-logo")
    sources = [*Path("csrc").rglob("*.*"), *Path("tests").rglob("*.cu")]
    session.run("clang-format", "--dry-run", "--Werror", *map(str, sources), log=False)
    if shutil.which("actionlint"):
        session.run("actionlint", external=True)
    else:
        session.warn("actionlint is not on PATH, so the workflows were not checked")


@nox.session(reuse_venv=True, allow_parallel=True)
def lint(session: nox.Session) -> None:
    """ruff, mypy, import-linter, clang-format and actionlint."""
    run_linters(session)


@nox.session(reuse_venv=True)
def quick(session: nox.Session) -> None:
    """The linters and the API tests on the CPU. It keeps its environment, and compiles only what has changed."""
    run_linters(session)
    chosen = VARIANTS["base-sm90"]
    install(session, wheel := build(session, chosen), nvshmem=False)
    session.install("--force-reinstall", "--no-deps", str(wheel))  # The installed build may have the same version.
    pytest(session, chosen, "tests/api", "-m", "not gpu")


@nox.session(allow_parallel=True)
@nox.parametrize("row", list(MATRIX), ids=list(MATRIX))
def variant(session: nox.Session, row: str) -> None:
    """One variant: its audit, import, guards and demo, and its kernels if there is a GPU that can run them."""
    chosen = MATRIX[row]
    wheel = build(session, chosen)
    install(session, wheel, nvshmem="nvshmem" in chosen.modules)
    audit(session, {row: wheel})

    gpu = "import torch; print(*torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0))"
    major, minor = map(int, ask(session, gpu).split())
    if not chosen.runs_on("core", major, minor):
        session.env["CUDA_VISIBLE_DEVICES"] = ""
    pytest(session, chosen, "tests/installed")
    if chosen.runs_on("core", major, minor):
        across_nodes = chosen.runs_on("nvshmem", major, minor)
        pytest(session, chosen, "tests", "--gpu", *([] if across_nodes else ["-k", "not nvshmem and not strict"]))


def released_pair(session: nox.Session) -> dict[str, Path]:
    """Builds, repairs, installs and audits the two released wheels."""
    session.install("auditwheel", "patchelf")
    pair = {}
    for row, each in RELEASED.items():
        repaired = (wheel := build(session, each)).parent / "repaired"
        session.run("auditwheel", "repair", "--exclude=libnvshmem_host.so.3", f"--wheel-dir={repaired}", str(wheel))
        pair[row] = next(repaired.glob("*.whl"))
    install(session, pair["base"], pair["addon"], nvshmem=True)
    audit(session, pair)
    return pair


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite, on the released pair. Tests that need a GPU skip where there is none."""
    released_pair(session)
    session.install(*toolchain.build_requirements(VARIANTS["base"]))  # Some tests compile.
    session.install(IMPORT_LINTER, "matplotlib", "playwright")  # playwright drives the chromium on PATH.
    install_callers(session)
    pytest(session, VARIANTS["source"], "tests")


@nox.session
def wheels(session: nox.Session) -> None:
    """The released pair for this Python, in dist/."""
    pair = released_pair(session)
    pytest(session, VARIANTS["source"], "tests/installed")
    (ROOT / "dist").mkdir(exist_ok=True)
    for wheel in pair.values():
        session.log(shutil.copy(wheel, ROOT / "dist"))


@nox.session
def sdist(session: nox.Session) -> None:
    """Builds both variants of the package from its source distribution."""
    session.install("build")
    folder = Path(session.create_tmp()).resolve()
    for row in ("base-sm90", "nvshmem-sm90"):
        session.run("python", "-m", "build", f"--outdir={folder / row}", env=MATRIX[row].environment(), silent=True)
    built = {wheel.parent.name: wheel for wheel in folder.glob("*/*.whl")}
    install(session, built["nvshmem-sm90"], nvshmem=True)
    audit(session, built)


@nox.session
@nox.parametrize("tool", ["pip", "uv pip"], ids=["pip", "uv"])
def installers(session: nox.Session, tool: str) -> None:
    """From a clone, the sdist, a git URL and the wheels. Each must bring NVSHMEM, keep torch and run the demo."""
    session.install("torch", "numpy", "build", "uv")
    quick = VARIANTS["nvshmem-sm90"]
    session.env.update(quick.environment())
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "build", "--sdist", f"--outdir={folder}", silent=True)
    base, addon = (build(session, dataclasses.replace(each, targets=quick.targets)) for each in RELEASED.values())
    ways = [
        [f"{ROOT}[nvshmem]"],
        [f"{next(folder.glob('*.tar.gz'))}[nvshmem]"],
        [f"deep-ep[nvshmem] @ git+{ROOT.as_uri()}"],
        [f"{base}[nvshmem]", str(addon)],
    ]
    session.chdir(folder)
    torch = ask(session, "import torch; print(torch.__version__)")
    for way in ways:
        session.run(*tool.split(), "install", "--quiet", *way)
        features = json.loads(ask(session, "import deep_ep.cli; deep_ep.cli.main(['doctor', '--json'])"))
        found = [*features["modules"]], all(features["nvshmem"].values()), features["torch"]["version"]
        if found != (["core", "nvshmem"], True, torch):
            session.error(f"beside torch {torch}, {way} installed {features}")
        session.run("deep-ep", "demo", env={"CUDA_VISIBLE_DEVICES": ""})
        packages = ["deep-ep", "deep-ep-nvshmem", "nvshmem4py-cu13", "nvidia-nvshmem-cu13"]
        session.run("python", "-m", "pip", "uninstall", "--yes", *packages, silent=True)


@nox.session
def cuda12(session: nox.Session) -> None:
    """The base wheel from the CUDA of older drivers. It needs micromamba."""
    session.env["CUDA_HOME"] = home = str(Path(session.create_tmp(), "cuda").resolve())
    session.run("micromamba", "create", "-qy", f"--prefix={home}", "--channel=conda-forge", *CUDA_12, external=True)
    wheel = build(session, VARIANTS["base"])
    install(session, wheel, nvshmem=False)
    audit(session, {"base": wheel})
    expect_build(session, "core", "cuda", "12.9")
    pytest(session, VARIANTS["base"], "tests/installed")


@nox.session
def newest_nvshmem(session: nox.Session) -> None:
    """The released pair, built against the newest NVSHMEM that we know."""
    session.install("torch")
    session.env.update(DEEP_EP_NVSHMEM_VERSION=NEWEST_NVSHMEM, PIP_CONSTRAINT="")
    released_pair(session)
    expect_build(session, "nvshmem", "nvshmem", NEWEST_NVSHMEM)
    pytest(session, VARIANTS["source"], "tests/installed")


@nox.session
def torch_versions(session: nox.Session) -> None:
    """One wheel file, with the torch that pip chooses and then with the oldest that we support."""
    wheel = build(session, VARIANTS["base"])
    install(session, wheel, nvshmem=False)
    pytest(session, VARIANTS["base"], "tests/api", str(ROOT / "tests/installed"))
    session.install(f"torch=={OLDEST_TORCH}", env={"PIP_CONSTRAINT": ""})
    pytest(session, VARIANTS["base"], "tests/api", str(ROOT / "tests/installed"))


@nox.session
@nox.parametrize("build_name", list(GPU_BUILDS), ids=list(GPU_BUILDS))
def gpu(session: nox.Session, build_name: str) -> None:
    """The tests that need a GPU."""
    chosen = GPU_BUILDS[build_name]
    install(session, build(session, chosen), nvshmem="nvshmem" in chosen.modules)
    if "nvshmem" in chosen.modules:
        session.install(*toolchain.build_requirements(VARIANTS["base"]))  # To compile the strict network.
    install_callers(session)
    pytest(session, chosen, "tests", "--gpu")


@nox.session
@nox.parametrize("tool", ["memcheck", "racecheck"], ids=["memcheck", "racecheck"])
def sanitize(session: nox.Session, tool: str) -> None:
    """Every kernel under compute-sanitizer, which must be on PATH. It needs a GPU."""
    install(session, build(session, VARIANTS["source"]), nvshmem=True)
    with session.chdir(session.create_tmp()):
        session.run(str(ROOT / "tests/sanitize.sh"), tool, *session.posargs, external=True)
