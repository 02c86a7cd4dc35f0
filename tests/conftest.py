"""Tests run real jobs, through the harness that `doctor` uses."""

import multiprocessing
import os
import re
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from platforms import IS_NATIVE, MARKERS

from torchfix._doctor import harness
from torchfix._doctor.harness import Job

pytest.register_assert_rewrite("compare")
import compare  # noqa: E402

HAS_TORCH = find_spec("torch") is not None
START_METHOD = multiprocessing.get_all_start_methods()[0]  # Python's default
# On a busy machine, spawned workers can still be importing 5 s after their loader was dropped, or
# have imported for so long that they are only then exiting.
LATE = "set-up" if START_METHOD == "fork" else "(set-up|clean-up or its exit hooks)"
SLOW_SPAWN = re.compile(compare.SLOW_STOP.pattern + rf"\n(.*in its {LATE}.\n)+  Ctrl-C.*\n")

collect_ignore = [
    str(path)
    for path in Path(__file__).parent.rglob("test_*.py")
    if path.parent.name != "unit"
    and not (find_spec("mxnet") if path.name == "test_mxnet.py" else HAS_TORCH)
]


def pytest_addoption(parser):
    parser.addoption("--start-method", default=START_METHOD, help="for tests that name none")
    parser.addoption("--storm-trials", type=int, default=4, help="for each mode")
    parser.addoption("--storm-kills", type=int, default=40, help="in the storm of kills")
    parser.addoption("--line-step", type=int, default=1, help="interrupt only every nth line")
    parser.addoption("--storm-seed", type=int, default=0)
    parser.addoption(
        "--passed",
        type=lambda text: Path(text).resolve(),  # Some tests change the directory.
        help="list passed tests in this file, and leave out those that it has",
    )
    parser.addoption(
        "--without-fixes",
        action="store_true",
        help="run each test of a fix with that fix off ('1': all), and fail if it passes",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report, passed = (yield).get_result(), item.config.getoption("--passed")
    item.has_passed = report.passed and getattr(item, "has_passed", True)  # in each of its phases
    if passed and report.when == "teardown" and item.has_passed:
        with passed.open("a", encoding="utf-8") as file:
            print(item.nodeid, file=file)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--passed"):
        passed = config.getoption("--passed").read_text("utf-8").splitlines()
        items[:] = [item for item in items if item.nodeid not in passed]
    if config.getoption("--without-fixes"):
        Job.patience = 4.0
        marked = ((item, item.get_closest_marker("fix")) for item in items)
        items[:] = [item for item, fix in marked if fix and fix.kwargs.get("only_if", True)]
        for item in items:
            item.add_marker(pytest.mark.xfail(reason="its fix is off", strict=True))
    for item in items:
        if item.get_closest_marker("job") or item.get_closest_marker("parity"):
            item.fixturenames.append("launch")
        for name, is_there in MARKERS.items():
            for marker in () if is_there else item.iter_markers(name):
                item.add_marker(pytest.mark.skip(reason=f"needs {marker.args[0]}"))


@pytest.fixture(scope="session")
def launcher():
    # Not MXNet: in 1.3 and 1.4, a fork of a process that has imported it aborts at exit.
    preload = ["pytest", "torchfix._doctor.parts" if HAS_TORCH else "numpy"]
    with closing(harness.launcher(preload)) as launcher:
        yield launcher


@pytest.fixture
def watch(request, monkeypatch):
    """Ends each job after the test, and shows its output if the test has failed."""
    for name in [name for name in os.environ if name.startswith(("TORCHFIX_", "_TORCHFIX_"))]:
        monkeypatch.delenv(name)
    if request.config.getoption("--without-fixes"):
        monkeypatch.setenv("TORCHFIX_DISABLE", *request.node.get_closest_marker("fix").args)
    with ExitStack() as stack:

        def watch(job):
            stack.enter_context(job)
            stack.callback(lambda: print(f"--- out\n{job.stdout[-2000:]}--- err\n{job.stderr}"))
            return job

        yield watch


@pytest.fixture
def launch(request, launcher, watch):
    """Run a module-level function as a job. Keyword arguments are environment variables."""
    default = {"start_method": request.config.getoption("--start-method")}

    def launch(function, *args, **env):
        env = {**default, **env}
        if env["start_method"] not in ("", *multiprocessing.get_all_start_methods()):
            pytest.skip(f"needs the start method {env['start_method']}")
        return watch(launcher(function, *args, **env))

    return launch


@pytest.fixture
def line_step(request):
    return request.config.getoption("--line-step")


@pytest.fixture
def can_share_by_file(launch):
    """In the wheel of torch 1.2.0, torch_shm_manager lacks a library and cannot start. Under
    gVisor it aborts when a client hangs up."""
    from support import share_one_tensor  # This imports torch, which the unit tests do without.

    probe = launch(share_one_tensor, TORCHFIX_DISABLE="1")
    probe.until(lambda: probe.status is not None, "exit")
    return IS_NATIVE and "error executing torch_shm_manager" not in probe.stderr


@pytest.fixture(scope="session")
def can_mount(launcher):
    from support import mount_once

    with launcher(mount_once) as probe:
        if probe.wait_for("mounted") != "True":
            pytest.skip("cannot make a private mount here")


@pytest.fixture
def execute(watch):
    """Run a command as a job, with the checkout importable."""
    root = str(Path(__file__).resolve().parents[1])
    return lambda *command, **env: watch(
        Job().execute([str(word) for word in command], {"PYTHONPATH": root, **env})
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("job") or pyfuncitem.get_closest_marker("parity")
    if marker is None:
        return None
    code = pyfuncitem.obj.__code__
    args = [pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]]
    launch = partial(pyfuncitem.funcargs["launch"], pyfuncitem.obj, *args)
    (run_job if marker.name == "job" else compare.compare)(launch, *marker.args, **marker.kwargs)
    return True


def run_job(launch, limit=0, says="", **env):
    job = launch(**env)
    job.finish(limit=limit)
    stderr = SLOW_SPAWN.sub("", job.stderr)
    # A message's first line stands at the margin, and its details are indented.
    assert set(re.findall(r"(?m)^\S.*", stderr)) == ({says} if says else set())
    assert says or not stderr
