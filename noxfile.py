"""The sessions behind `./dev`. There is one `test(ROW)` for each row of compat_matrix.yaml."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict
from xml.etree import ElementTree

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import matrix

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


def install(session: nox.Session, row: str, *packages: str, cache: bool = True) -> None:
    wanted = [row.replace("-", "=="), *ROWS[row].get("with", ()), "wrapt", "pytest", "pyyaml"]
    session.install(*wanted, *packages, *(() if cache else ("--no-cache",)))
    session.env["PYTHONPATH"] = str(matrix.ROOT)


def measure(session: nox.Session, row: str) -> Dict[str, Any]:
    report = Path(session.create_tmp()) / "tests.xml"
    report.unlink(missing_ok=True)
    chosen = "not frameworks and not slurm" + ("" if ROWS[row].get("ci") else " and not once")
    session.run("pytest", "-q", "-m", chosen, f"--junitxml={report}", success_codes=[0, 1])
    suite = next(ElementTree.parse(report).iter("testsuite"))
    total, skipped, *bad = (
        int(suite.attrib[k]) for k in ("tests", "skipped", "failures", "errors")
    )
    result: Dict[str, Any] = {"passed": total - skipped - sum(bad), "failed": sum(bad)}
    if row.startswith("torch"):
        doctor = [f"{session.bin}/python", "-m", "_torchfix_entry", "doctor", "--json"]
        found = json.loads(subprocess.run(doctor, stdout=subprocess.PIPE).stdout)
        result["doctor"] = "passes" if found["ok"] else "FAILS"
        result["stock_fails"] = [e["name"] for e in found["experiments"] if not e["stock"]["ok"]]
    return {**result, "date": datetime.date.today().isoformat()}


def add_sessions(row: str) -> None:
    python = interpreter(row)
    benched = ["bench"] if ROWS[row].get("bench") else []

    @nox.session(name=f"test-{row}", python=python, default=False)
    def test(session: nox.Session) -> None:
        """Run the tests. Arguments go to pytest."""
        install(session, row, "pip", "setuptools", "wheel")
        session.run("pytest", *session.posargs)

    @nox.session(name=f"matrix-{row}", python=python, tags=["matrix"], default=False)
    def verify(session: nox.Session) -> None:
        """Run the tests and the doctor, and record the result. `--drop` frees the disk after."""
        drop = "--drop" in session.posargs
        try:
            install(session, row, "pip", "setuptools", "wheel", cache=not drop)
            result = measure(session, row)
        finally:
            if drop:
                shutil.rmtree(session.virtualenv.location)
        matrix.record(row, result)
        if result["failed"] or result.get("doctor") == "FAILS":
            session.error(f"{row}: {result}")

    @nox.session(name=f"bench-{row}", python=python, tags=benched, default=False)
    def bench(session: nox.Session) -> None:
        """Run the benchmark. Arguments go to it."""
        install(session, row)
        session.run("python", "benchmarks/run.py", *session.posargs)


for name in ROWS:
    add_sessions(name)


@nox.session(python=interpreter(FRAMEWORKS["row"]))
def frameworks(session: nox.Session) -> None:
    """Run the tests with the frameworks that compat_matrix.yaml lists."""
    # Not a local build such as +cpu: the index's torchvision loads only with the index's torch.
    exact = FRAMEWORKS["row"].replace("-", "===")
    install(session, FRAMEWORKS["row"], exact, *map("==".join, FRAMEWORKS["versions"].items()))
    session.run("pytest", "-m", "frameworks", *session.posargs)


@nox.session(python=interpreter(FRAMEWORKS["row"]), default=False)
def slurm(session: nox.Session) -> None:
    """Start a Slurm of one node, and run the recipes of docs/recipes.md under it."""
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
