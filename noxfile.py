"""The sessions behind `./dev`. There is one `test(ROW)` for each row of compat_matrix.yaml."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List
from xml.etree import ElementTree

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import gvisor
import matrix
from wine import Wine

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each job would compile torch anew
if "PIP_FIND_LINKS" in os.environ:
    os.environ.setdefault("UV_FIND_LINKS", os.environ["PIP_FIND_LINKS"])

LINTERS = ("ruff==0.17.8", "mypy==2.5.0")
ROWS = matrix.runnable()
FRAMEWORKS = matrix.load()["frameworks"]


def interpreter(row: str) -> str:
    """pyenv's shims hide a Python that is not selected. Otherwise nox finds or fetches it."""
    version = ROWS[row]["python"]
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    return str(max(pyenv.glob(f"versions/{version}.*/bin/python"), default=version))


def requirements(row: str) -> List[str]:
    always = "wrapt", "cloudpickle", "pytest", "pyyaml"
    return ["==".join(row.split("-")[:2]), *ROWS[row].get("with", ()), *always]


def install(session: nox.Session, row: str, *packages: str, cache: bool = True) -> None:
    session.install(*requirements(row), *packages, *(() if cache else ("--no-cache",)))
    session.env["PYTHONPATH"] = str(matrix.ROOT)


def measure(
    session: nox.Session, row: str, call: Callable[..., object], output: Callable[..., bytes]
) -> Dict[str, Any]:
    """The two functions run the row's Python."""
    report, passed = Path("build", f"{row}.xml"), Path("build", f"{row}.passed")
    report.parent.mkdir(exist_ok=True)
    report.unlink(missing_ok=True)
    passed.open("a" if "--resume" in session.posargs else "w").close()
    is_whole = ROWS[row].get("ci") or ROWS[row].get("wine")
    chosen = "not frameworks and not slurm and not gpu" + ("" if is_whole else " and not once")
    call("-m", "pytest", "-q", "-m", chosen, f"--junitxml={report}", f"--passed={passed}")
    suite = next(ElementTree.parse(report).iter("testsuite"))
    result: Dict[str, Any] = {
        "passed": len(passed.read_text("utf-8").splitlines()),
        "failed": int(suite.attrib["failures"]) + int(suite.attrib["errors"]),
    }
    if row.startswith("torch"):
        found = json.loads(output("-m", "_torchfix_entry", "doctor", "--json"))
        if not found["ok"]:
            print(json.dumps(found, indent=2))  # The record does not say which experiment failed.
        result["doctor"] = "passes" if found["ok"] else "FAILS"
        faults = (e for e in found["experiments"] if not (e["stock"]["ok"] or e["is_choice"]))
        result["stock_fails"] = [each["name"] for each in faults]
    return {**result, "date": datetime.date.today().isoformat()}


def record(session: nox.Session, row: str, result: Dict[str, Any]) -> None:
    matrix.record(row, result)
    if result["failed"] or result.get("doctor") == "FAILS":
        session.error(f"{row}: {result}")


def add_sessions(row: str) -> None:
    python = interpreter(row)
    benched = ["bench"] if ROWS[row].get("bench") else []

    def command(session: nox.Session, *args: str) -> List[str]:
        """What runs the row's Python."""
        sandbox = [sys.executable, gvisor.__file__] if ROWS[row].get("gvisor") else []
        return [*sandbox, f"{session.bin}/python", *args]

    @nox.session(name=f"test-{row}", python=python, default=False)
    def test(session: nox.Session) -> None:
        """Run the tests. Arguments go to pytest."""
        install(session, row, "pip", "setuptools", "wheel")
        session.run(*command(session, "-m", "pytest", *session.posargs), external=True)

    @nox.session(name=f"matrix-{row}", python=python, tags=["matrix"], default=False)
    def verify(session: nox.Session) -> None:
        """Run the tests and the doctor, and record the result. `--drop` frees the disk after."""

        def call(*args: str) -> None:
            session.run(*command(session, *args), success_codes=[0, 1], external=True)

        def output(*args: str) -> bytes:
            return subprocess.run(command(session, *args), stdout=subprocess.PIPE).stdout

        drop = "--drop" in session.posargs
        try:
            install(session, row, "pip", "setuptools", "wheel", cache=not drop)
            result = measure(session, row, call, output)
        finally:
            if drop:
                shutil.rmtree(session.virtualenv.location)
        record(session, row, result)

    @nox.session(name=f"bench-{row}", python=python, tags=benched, default=False)
    def bench(session: nox.Session) -> None:
        """Run the benchmark. Arguments go to it."""
        install(session, row, "pillow", "spdl-core==0.8.0; python_version >= '3.10'")
        session.run("python", "benchmarks/run.py", *session.posargs)


def add_wine_sessions(row: str) -> None:
    folder = matrix.ROOT / ".nox" / row

    @contextmanager
    def running(drop: bool = False) -> Iterator[Wine]:
        wine = Wine(folder)
        wine.build(ROWS[row]["python"], requirements(row))
        try:
            yield wine
        finally:
            wine.stop()
            if drop:
                shutil.rmtree(folder)

    @nox.session(name=f"test-{row}", python=False, default=False)
    def test(session: nox.Session) -> None:
        """Run the tests under Wine. Arguments go to pytest."""
        with running() as wine:
            if wine.call("-m", "pytest", *session.posargs):
                session.error("pytest has failed")

    @nox.session(name=f"matrix-{row}", python=False, tags=["matrix"], default=False)
    def verify(session: nox.Session) -> None:
        """Run the tests and the doctor under Wine, and record the result."""

        def call(*args: str) -> None:
            if wine.call(*args) not in (0, 1):
                session.error("pytest has not finished")

        with running("--drop" in session.posargs) as wine:
            result = measure(session, row, call, wine.output)
        record(session, row, result)


for name in ROWS:
    (add_wine_sessions if ROWS[name].get("wine") else add_sessions)(name)


@nox.session(python=interpreter(FRAMEWORKS["row"]))
def frameworks(session: nox.Session) -> None:
    """Run the tests with the frameworks that compat_matrix.yaml lists."""
    # Not a local build such as +cpu: the index's torchvision loads only with the index's torch.
    exact = FRAMEWORKS["row"].replace("-", "===")
    install(session, FRAMEWORKS["row"], exact, *map("==".join, FRAMEWORKS["versions"].items()))
    session.run("pytest", "-m", "frameworks", *session.posargs)


@nox.session(python=interpreter(FRAMEWORKS["row"]), default=False)
def slurm(session: nox.Session) -> None:
    """Start a Slurm of one node, and run the scripts of docs/cluster.md under it."""
    session.env["PATH"] = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])  # for the daemons
    session.run("python", "tests/slurm/cluster.py")
    install(session, FRAMEWORKS["row"])
    session.install("--no-deps", "--editable", ".")  # The recipes call the command by its name.
    session.run("pytest", "-m", "slurm", "tests/slurm", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Interrupt the example without and with torchfix."""
    install(session, FRAMEWORKS["row"])
    session.run("python", "examples/compare.py")


@nox.session
def unit(session: nox.Session) -> None:
    """Run the tests that need neither torch nor a job. Arguments go to pytest."""
    session.install("wrapt", "pytest")
    session.run("pytest", "tests/unit", *session.posargs, env={"PYTHONPATH": str(matrix.ROOT)})


@nox.session(default=False)
def misspell(session: nox.Session) -> None:
    """Measure how many misspelt attributes mypy notices."""
    session.install(*LINTERS)
    session.run("python", "tools/misspell.py")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    session.install(*LINTERS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    windows = map(str, Path("torchfix").glob("*/windows.py"))
    session.run("mypy", "--platform=win32", "--follow-imports=silent", *windows)
