"""`nox` lints, and builds, audits and tests every variant. `nox -l` lists the sessions."""

import contextlib
import dataclasses
import fcntl
import functools
import http.server
import json
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT))
from wheels import machine, page, requirements, toolchain  # noqa: E402
from wheels.compiler import OBJECTS, VERSION  # noqa: E402
from wheels.variants import MATRIX, NVSHMEM_RELEASES, OLDEST_DRIVERS, RELEASED, VARIANTS, Variant  # noqa: E402

nox.needs_version = ">=2026.10.20"
nox.options.error_on_external_run = True  # A session must never install with a pip from outside its environment.
nox.options.sessions = ["lint", "variant", "tests"]

IMPORT_LINTER = "import-linter==2.18"
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5", IMPORT_LINTER]
AUDIT = nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), "audit")
OLDEST_TORCH = "2.5.1"
CUDA_12 = ROOT / "build" / "cuda-12"
NO_CUDA_12 = "CUDA 12.9 is needed. Install micromamba, which fetches it, and use g++ 14 and glibc 2.40 at most"

# Hopper can run all four, and so test both paths of both modules.
GPU_BUILDS = {
    "base": VARIANTS["base"],
    "sm80": VARIANTS["base-sm80"],
    "nvshmem": VARIANTS["source"],
    "nvshmem-no-tma": dataclasses.replace(VARIANTS["source"], sm90_features=False),
}


def cuda_12(session: nox.Session) -> Path | None:
    """Returns a CUDA 12 toolkit that can build the released wheels here: conda-forge's, or else an installed one."""
    if not CUDA_12.exists() and shutil.which("micromamba"):
        options = ["--quiet", "--yes", f"--prefix={CUDA_12}", "--channel=conda-forge"]
        session.run("micromamba", "create", *options, *toolchain.CONDA_CUDA_12, external=True)
    with contextlib.suppress(FileNotFoundError):
        base = RELEASED["base"]
        cuda = toolchain.Cuda.at(CUDA_12) if CUDA_12.exists() else toolchain.installed_cuda_12(base, why="")
        return None if toolchain.compile_error(cuda, base) else cuda.root
    return None


def build(session: nox.Session, variant: Variant) -> Path:
    """Builds a wheel in a folder of its own, since all variants of a distribution have the same file name."""
    folder = Path(session.create_tmp(), variant.name).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    environment = variant.environment()
    if variant.cuda:  # A released wheel must not depend on what else this machine has.
        home = (cuda_12(session) or session.error(NO_CUDA_12)) if variant.cuda == 12 else ""
        environment |= {"CUDA_HOME": str(home), "NVSHMEM_DIR": "", "DEEP_EP_NVSHMEM_VERSION": ""}
    session.install("pip")  # A backend such as uv makes environments without.
    command = ["python", "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", ROOT / variant.project]
    with Path(__file__).open() as lock:  # Under --parallel, since setuptools writes its metadata into the tree.
        fcntl.flock(lock, fcntl.LOCK_EX)
        session.run(*map(str, command), env=environment)
    return next(folder.glob("*.whl"))


def build_repaired(session: nox.Session, *rows: str) -> dict[str, Path]:
    """Builds these rows of the table, and gives each wheel its manylinux tag."""
    session.install("auditwheel", "patchelf")
    built = {}
    for row in rows:
        repaired = (wheel := build(session, VARIANTS[row])).parent / "repaired"
        session.run("auditwheel", "repair", "--exclude=libnvshmem_host.so.3", f"--wheel-dir={repaired}", str(wheel))
        built[row] = next(repaired.glob("*.whl"))
    return built


def install(session: nox.Session, wheel: Path, *addon: Path, nvshmem: bool) -> None:
    """Installs a wheel and what tests and the audit need. An add-on brings the NVSHMEM for its own CUDA."""
    session.install(f"{wheel}[test{',nvshmem' * (nvshmem and not addon)}]", *map(str, addon), *AUDIT)


def install_callers(session: nox.Session) -> None:
    """Installs the frameworks that tests call. The last two come without their requirements."""
    session.install("transformers>=5.23,<6", "accelerate")
    session.env["PYTHONPATH"] = folder = str(Path(session.create_tmp(), "callers").resolve())
    options = ["--no-deps", "--python-version=3.12", "--ignore-requires-python", "--only-binary=:all:", "--upgrade"]
    frameworks = ["megatron-core==0.21.0", "torchtitan==0.4.0"]
    session.run("python", "-m", "pip", "install", "--quiet", *options, f"--target={folder}", *frameworks)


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
    sources = [*Path("csrc").rglob("*.*"), *Path("tests").rglob("*.cu"), *Path("tests").rglob("*.?pp")]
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


def pytest_pair(session: nox.Session, base: str, folder: str, *options: str) -> None:
    """Runs tests on a row of the base wheel that is installed with an add-on."""
    pytest(session, dataclasses.replace(VARIANTS[base], modules=("core", "nvshmem"), cuda=None), folder, *options)


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite, on the released base wheel and the add-on for CUDA 13. GPU tests skip where there is no GPU."""
    if (base := "base" if cuda_12(session) else "source-base") != "base":
        session.warn(f"The base wheel is built with CUDA 13. For the released one, {NO_CUDA_12}")
    pair = build_repaired(session, base, "addon-cu13" if machine.driver() else "sample-addon-cu13")
    install(session, *pair.values(), nvshmem=True)
    audit(session, pair)
    session.install(*requirements.for_building(VARIANTS["source-base"]), "pip")  # Some tests compile.
    session.install(IMPORT_LINTER, "matplotlib", "playwright")  # playwright drives the chromium on PATH.
    install_callers(session)
    pytest_pair(session, base, "tests")


def gather_release(session: nox.Session, built: dict[str, Path], folder: Path) -> None:
    """Makes a folder of a release's files: these wheels, the sdist, their checksums and the page for --find-links."""
    shutil.rmtree(folder, ignore_errors=True)
    session.install("build")
    session.run("python", "-m", "build", "--sdist", f"--outdir={folder}", str(ROOT), silent=True)
    for wheel in built.values():
        shutil.copy(wheel, folder)
    page.write(folder)


@nox.session
def wheels(session: nox.Session) -> None:
    """A release's files for this Python, in dist/. It compiles five modules for five GPUs each."""
    built = build_repaired(session, *RELEASED)
    install(session, built["base"], built["addon-cu13"], nvshmem=True)
    audit(session, built)
    pytest_pair(session, "base", "tests/installed")
    gather_release(session, built, ROOT / "dist")


@nox.session
@nox.parametrize("row", list(RELEASED), ids=list(RELEASED))
def manylinux(session: nox.Session, row: str) -> None:
    """One released wheel for every Python, in wheelhouse/. cibuildwheel builds, audits and tests each in Docker."""
    environment = RELEASED[row].environment() | {"ROW": row}
    if RELEASED[row].cuda == 12:
        if cuda_12(session) != CUDA_12:
            session.error(NO_CUDA_12)
        environment["CUDA_HOME"] = f"/project/{CUDA_12.relative_to(ROOT)}"  # cibuildwheel copies the tree to /project.
    settings = {
        "CIBW_ENVIRONMENT": " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items()),
        "CIBW_ENVIRONMENT_PASS_LINUX": "RELEASE_REPOSITORY PIP_EXTRA_INDEX_URL PIP_NO_CACHE_DIR",
    }
    session.install("cibuildwheel>=3.4,<4")
    session.run("cibuildwheel", RELEASED[row].project, *session.posargs, env=settings)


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


@contextlib.contextmanager
def served(folder: Path) -> Iterator[str]:
    """Serves a folder on this machine, and yields its URL."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@nox.session
@nox.parametrize("tool", ["pip", "uv pip"], ids=["pip", "uv"])
def installers(session: nox.Session, tool: str) -> None:
    """Each way to install. It must bring the right modules, keep torch and IBGDA, and run the demo."""
    built = build_repaired(session, "sample-base", "sample-addon-cu13", "sample-addon-cu12")
    gather_release(session, built, dist := Path(session.create_tmp(), "dist").resolve())
    session.install("torch", "numpy", "uv")
    session.chdir(dist.parent)
    torch = ask(session, "import torch; print(torch.__version__)")
    # If our files were broken, an installer could otherwise fall back to the index's deep-ep, and run its code.
    (ours_only := dist.with_name("constraints.txt")).write_text(f"deep-ep=={VERSION}\n")
    session.env.update(TORCH_CUDA_ARCH_LIST="9.0", DEEP_EP_OBJECT_CACHE=str(OBJECTS))

    def check(*commands: str, cuda: int | None = 13) -> None:
        for command in commands:
            session.run(*tool.split(), "install", "--quiet", f"--constraint={ours_only}", *shlex.split(command))
        report = json.loads(ask(session, "import deep_ep.cli; deep_ep.cli.main(['doctor', '--json'])"))
        module = report["modules"].get("nvshmem")
        found = int(float(module["cuda"])) if module and report["nvshmem"]["nvshmem4py"] else None
        has_ibgda = not any("To restore IBGDA" in warning for warning in report["warnings"])
        if ("core" in report["modules"], found, has_ibgda, report["torch"]["version"]) != (True, cuda, True, torch):
            session.error(f"beside torch {torch}, {commands} installed {report}")
        session.run("deep-ep", "demo", env={"CUDA_VISIBLE_DEVICES": ""})
        packages = [f"{name}-cu{major}" for name in ("nvshmem4py", "nvidia-nvshmem") for major in OLDEST_DRIVERS]
        session.run("python", "-m", "pip", "uninstall", "--yes", "deep-ep", "deep-ep-nvshmem", *packages, silent=True)
        session.install("torch")  # This brings back torch's own NVSHMEM, if it has one.

    check("-f dist deep-ep", cuda=None)
    check("-f dist deep-ep[nvshmem]")
    with served(dist) as url:
        check(f"--no-index --no-deps -f {url} deep-ep=={VERSION}", f"-f {url} deep-ep[nvshmem]=={VERSION}")
    check(shlex.join([f"{built['sample-base']}[nvshmem]", str(built["sample-addon-cu13"])]))
    check(shlex.quote(f"{ROOT}[nvshmem]"))
    check(f"dist/deep_ep-{VERSION}.tar.gz[nvshmem]")
    check(shlex.quote(f"deep-ep[nvshmem] @ git+{ROOT.as_uri()}"))
    if "+cpu" in torch:  # A torch for CUDA 13 rules out the packages for CUDA 12.
        check("-f dist deep-ep[nvshmem-cu12]", cuda=12)


@nox.session
@nox.parametrize("cuda", list(OLDEST_DRIVERS), ids=[f"cu{major}" for major in OLDEST_DRIVERS])
def nvshmem_releases(session: nox.Session, cuda: int) -> None:
    """An add-on beside the real library of every NVSHMEM release that we know. It downloads up to 3 GB."""
    pair = build_repaired(session, "sample-base", f"sample-addon-cu{cuda}")
    install(session, *pair.values(), nvshmem=True)
    audit(session, pair)
    session.env["ALL_NVSHMEM_RELEASES"] = "1"
    pytest_pair(session, "sample-base", "tests/packaging/test_nvshmem_releases.py")


@nox.session
def newest_nvshmem(session: nox.Session) -> None:
    """A source build for the newest NVSHMEM that we know."""
    session.install("torch")
    session.env.update(DEEP_EP_NVSHMEM_VERSION=NVSHMEM_RELEASES[-1], PIP_CONSTRAINT="")
    install(session, wheel := build(session, chosen := MATRIX["nvshmem-sm90"]), nvshmem=True)
    session.install(f"nvidia-nvshmem-cu{toolchain.FETCHED_CUDA}=={NVSHMEM_RELEASES[-1]}")
    audit(session, {"nvshmem-sm90": wheel})
    expect_build(session, "nvshmem", "nvshmem", NVSHMEM_RELEASES[-1])
    pytest(session, chosen, "tests/installed")


@nox.session
@nox.parametrize("torch", [f"torch=={OLDEST_TORCH}", "torch"], ids=["oldest", "newest"])
def torch_versions(session: nox.Session, torch: str) -> None:
    """The CPU tests of the library, on the base wheel beside the oldest torch that we support or the newest."""
    session.env["PIP_CONSTRAINT"] = ""
    session.install(torch)
    install(session, build(session, chosen := VARIANTS["sample-base"]), nvshmem=False)
    others = (str(ROOT / "tests" / folder) for folder in ("compatibility", "faults", "installed", "nn", "tracing"))
    pytest(session, chosen, "tests/api", *others, "-m", "not gpu")


@nox.session
@nox.parametrize("build_name", list(GPU_BUILDS), ids=list(GPU_BUILDS))
def gpu(session: nox.Session, build_name: str) -> None:
    """The tests that need a GPU."""
    chosen = GPU_BUILDS[build_name]
    install(session, build(session, chosen), nvshmem="nvshmem" in chosen.modules)
    if "nvshmem" in chosen.modules:
        session.install(*requirements.for_building(VARIANTS["source-base"]), "pip")  # To compile the strict network.
    install_callers(session)
    pytest(session, chosen, "tests", "--gpu")


@nox.session
@nox.parametrize("tool", ["memcheck", "racecheck"], ids=["memcheck", "racecheck"])
def sanitize(session: nox.Session, tool: str) -> None:
    """Every kernel under compute-sanitizer, which must be on PATH. It needs a GPU."""
    install(session, build(session, VARIANTS["source"]), nvshmem=True)
    with session.chdir(session.create_tmp()):
        session.run(str(ROOT / "tests/sanitize.sh"), tool, *session.posargs, external=True)
