"""Start a job in a session of its own, signal it, and watch it from outside."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable, Dict, List, Optional, Sequence

from .._base import processes
from .zygote import Order

if sys.platform == "win32":
    from . import windows as host
else:
    from . import posix as host

KILL, is_running, block_with_the_gil = host.KILL, host.is_running, host.block_with_the_gil
TICK = 0.002 if os.name == "posix" else 0.03  # Under Wine, each look at a file takes a while.
NOISE = ("Exception ignored", "Exception in thread", "Fatal Python error", "leaked")


class Failed(AssertionError):
    """The job did not behave as it should."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


class Job:
    """A running job. It reports through lines on its standard output."""

    # The seconds after which a step counts as a hang. Without fork, each process imports torch.
    patience = 30.0 if sys.platform == "linux" else 120.0

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="job"))
        for name in ("out", "err"):
            (self.folder / name).touch()
        self.pid, self._session = 0, host.Session()
        self._process: Optional["subprocess.Popen[bytes]"] = None

    def execute(self, command: Sequence[str], env: Dict[str, str]) -> "Job":
        """Run a command, as a terminal would."""
        with open(self.folder / "out", "ab") as out, open(self.folder / "err", "ab") as err:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, "TMPDIR": str(self.folder), **env},
                cwd=str(self.folder),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                **host.POPEN_OPTIONS,
            )
        self.set_main(self._process.pid)
        return self

    def set_main(self, pid: int) -> None:
        self.pid = pid
        self._session.add(pid)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self._session.close()
        if self._process is not None:
            self._process.wait()
        shutil.rmtree(str(self.folder), ignore_errors=True)

    @property
    def stdout(self) -> str:
        return processes.read(str(self.folder / "out")).replace(os.linesep, "\n")

    @property
    def stderr(self) -> str:
        return processes.read(str(self.folder / "err")).replace(os.linesep, "\n")

    @property
    def last_error(self) -> str:
        return (self.stderr.strip().splitlines() or ["nothing on stderr"])[-1][:120]

    @property
    def status(self) -> Optional[int]:
        if self._process is not None:
            return self._process.poll()
        return next(map(int, self.said("status")), None)

    @property
    def workers(self) -> List[int]:
        return [int(pid) for pid in self.said("worker")]

    def said(self, word: str) -> List[str]:
        """What follows `word` on each whole line that starts with it."""
        lines = (line.partition(" ") for line in self.stdout.split("\n")[:-1])
        return [rest for first, _, rest in lines if first == word]

    def until(self, condition: Callable[[], object], what: str, limit: float = 0) -> float:
        start, limit = time.monotonic(), limit or self.patience
        while not condition():
            require(time.monotonic() - start < limit, f"no {what} within {limit:g} s")
            time.sleep(TICK)
        return time.monotonic() - start

    def wait_for(self, word: str, times: int = 1, limit: float = 0) -> str:
        self.until(lambda: len(self.said(word)) >= times or self.status is not None, word, limit)
        require(len(self.said(word)) >= times, f"ended before '{word}': {self.last_error}")
        return self.said(word)[times - 1]

    def allow(self, gate: str = "go") -> None:
        (self.folder / gate).touch()

    def signal_group(self, signum: int) -> None:
        self._session.send(signum)

    def processes(self) -> List[int]:
        """The live processes of the job's session."""
        return self._session.processes()

    def workers_gone(self, limit: float = 0) -> float:
        pids = self.workers
        require(pids, "no worker ever started")
        return self.until(lambda: not any(map(is_running, pids)), "end of the workers", limit)

    def finish(self, status: Sequence[int] = (0,), tracebacks: int = 0, limit: float = 0) -> None:
        """Wait for the exit; require its status, a quiet stderr and no process left."""
        self.until(lambda: self.status is not None, "exit", limit)
        require(self.status in status, f"exit status {self.status}: {self.last_error}")
        self.until(lambda: not self.processes(), "end of the job's other processes", limit)
        text = self.stderr
        chained = text.count("During handling of") + text.count("was the direct cause")
        count = text.count("Traceback (most recent call last)") - chained
        require(count == tracebacks, f"{count} tracebacks, not {tracebacks}")
        for noise in NOISE:
            require(noise not in text, f"'{noise}' on stderr")

    def finish_interrupted(self, limit: float = 0) -> None:
        self.finish((1, host.INTERRUPTED), tracebacks=1, limit=limit)  # 1 before Python 3.8
        require(self.last_error == "KeyboardInterrupt", f"ended with {self.last_error}")


class Launcher:
    """Runs module-level functions as jobs, each in a new interpreter."""

    def __call__(
        self, function: Callable[..., object], *args: object, start_method: str = "", **env: str
    ) -> Job:
        job = Job()
        disabled = os.environ.get("TORCHFIX_DISABLE", "")
        order: Order = {
            "module": function.__module__,
            "function": function.__name__,
            "args": args,
            "start_method": start_method,
            "folder": str(job.folder),
            "env": {"TMPDIR": str(job.folder), "TORCHFIX_DISABLE": disabled, **env},
        }
        self._start(job, order)
        job.set_main(int(job.wait_for("main")))  # On Windows, a venv's python.exe is its parent.
        return job

    def _start(self, job: Job, order: Order) -> None:
        script = f"from torchfix._doctor import zygote; zygote.run({json.dumps(order)!r})"
        job.execute([sys.executable, "-c", script], {"PYTHONPATH": _search_path(), **order["env"]})

    def close(self) -> None:
        pass


def launcher(preload: Sequence[str]) -> Launcher:
    """Windows has no fork, and on macOS one is not safe after those imports."""
    return _ForkingLauncher(preload) if sys.platform == "linux" else Launcher()


class _ForkingLauncher(Launcher):
    """Each job is a fork of one preloaded interpreter."""

    def __init__(self, preload: Sequence[str]) -> None:
        script = f"from torchfix._doctor import zygote; zygote.serve(*{list(preload)!r})"
        self._zygote = subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, "TORCHFIX_DISABLE": "1", "PYTHONPATH": _search_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._zygote.stdin and self._zygote.stdout
        self._orders, self._answers = self._zygote.stdin, self._zygote.stdout
        if b"ready\n" not in self._answers:
            self.close()
            raise Failed(f"importing {', '.join(preload)} failed")

    def _start(self, job: Job, order: Order) -> None:
        self._orders.write(json.dumps(order).encode() + b"\n")
        self._orders.flush()

    def close(self) -> None:
        self._orders.close()
        self._answers.close()
        self._zygote.wait()


def _search_path() -> str:
    """Jobs change folder, and must still find all that this process can import."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
