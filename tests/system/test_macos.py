"""Linux with what macOS lacks hidden, in every interpreter of the job. macOS itself has not run."""

import ctypes
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import (
    PROMPT,
    Calls,
    all_gone,
    allow_pinning,
    ctrl_c,
    first,
    indices,
    linux,
    said,
    skipping_errors,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._base import clock, processes
from torchfix._channel.transport import Sender
from torchfix._contract import Transfer
from torchfix._doctor import harness, parts
from torchfix._doctor.parts import Samples, loader

pytestmark = [linux("facilities to hide"), pytest.mark.once]
# torch and multiprocessing go on seeing Linux. Its socket buffers can be made as small as macOS's.
HIDE = """
import os, select
if os.environ["HIDE_POLL"]:
    del select.poll
import fcntl, signal, socket, sys, torch.multiprocessing, torch.utils.data
torch.multiprocessing.set_sharing_strategy("file_system")
del fcntl.F_SETSIG, signal.SIGRTMIN, signal.SIGRTMAX, socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC
vars(os).pop("memfd_create", None)

sys.platform = "darwin"
from torchfix._base import processes, signals, system
sys.platform = "linux"
processes.PROC = system.PROC = system.SHARED_MEMORY = "/nonexistent"
system.SCRATCH = system.SCRATCH.replace("/dev/shm", "/nonexistent")
from torchfix._base import files
from torchfix._channel import status, transport
from torchfix._patching import table
darwin = type(sys)("sys")
vars(darwin).update(vars(sys), platform="darwin")
status.sys = files.sys = transport.sys = table.sys = darwin
transport.HAS_DESCRIPTORS, transport._BUFFER = False, 4096
signals.ASYNCHRONOUS -= {32, 33}  # glibc keeps these.
"""


def large(index):
    return bytes([index]) * (1 << 20)


def crashes_twice(index):
    if index < 2:
        ctypes.string_at(0)


def run(method):
    multiprocessing.set_start_method(method)
    assert torchfix.status()["fixes"]["shared_memory"]["reason"].startswith("it needs Linux")
    tempfile.tempdir = None
    batches = loader(Calls(4, large), collate_fn=first, num_workers=1)
    assert list(batches) == list(map(large, range(4)))
    assert tempfile.tempdir is None  # The program can still set TMPDIR.

    signal.signal(signal.SIGTERM, lambda *_: None)
    allow_pinning()
    batches = iter(loader(Samples(12), pin_memory=True, num_workers=1))
    seen = take(batches, 4)
    os.kill(workers_of(batches)[0].pid, signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)
    ctrl_c()
    assert seen + indices(batches) == list(range(12))

    batches = iter(loader(Samples(work=parts.blocked), timeout=0.1))
    until(lambda: said("busy") == 2)
    with pytest.raises(RuntimeError, match="(?s)timed out.*in blocked"):
        next(batches)
    os.kill(workers_of(batches)[0].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="is killed by signal"):
        next(batches)
    del batches
    all_gone(PROMPT)

    batches = loader(Samples(4, crashes_twice), num_workers=1)
    seen, errors = skipping_errors(batches)
    assert seen == [2, 3] and all("in crashes_twice" in error for error in errors), errors
    list(loader(Samples(work=parts.blocked), num_workers=1))


@pytest.fixture
def as_on_macos(execute, tmp_path):
    def as_on_macos(call, hide_poll=""):
        (tmp_path / "sitecustomize.py").write_text(HIDE)
        here = Path(__file__).resolve().parent
        return execute(
            sys.executable,
            "-c",
            f"import test_macos; test_macos.{call}",
            PYTHONPATH=os.pathsep.join(map(str, [tmp_path, here, *here.parents][:4])),
            HIDE_POLL=hide_poll,
            TORCHFIX_GRACE_SECONDS="1",
        )

    return as_on_macos


@pytest.mark.parametrize("method, hide_poll", [("spawn", ""), ("fork", "1")])
def test_the_promises_hold(as_on_macos, method, hide_poll):
    job = as_on_macos(f"run({method!r})", hide_poll)
    job.wait_for("busy", 3, limit=90)
    os.kill(job.pid, signal.SIGKILL)
    job.workers_gone(PROMPT)
    job.until(lambda: not job.processes(), "end of the job's other processes")
    assert "Traceback" not in job.stderr


class KeepsTheGil(Samples):
    def __setstate__(self, state):
        self[0]

    def __getitem__(self, index):
        parts.block_with_the_gil(lambda: parts.say("worker", os.getpid()))


def hang(method):
    multiprocessing.set_start_method(method)
    list(loader(KeepsTheGil(), num_workers=1, worker_init_fn=None))


@pytest.mark.parametrize("method, name", [("fork", "SIGTERM"), ("spawn", "SIGHUP")])
def test_a_signal_that_ends_the_job_ends_a_worker_that_keeps_the_gil(as_on_macos, method, name):
    job = as_on_macos(f"hang({method!r})")
    job.wait_for("worker", limit=90)
    job.signal_group(getattr(signal, name))
    job.workers_gone(PROMPT)


def test_the_clock_is_the_one_that_stops_while_the_machine_sleeps(monkeypatch):
    monkeypatch.setattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_REALTIME, raising=False)
    assert time.time() <= runpy.run_path(clock.__file__)["now"]() <= time.time()


def test_a_socket_that_is_not_connected_means_that_the_receiver_has_gone():
    with socket.socket(socket.AF_UNIX) as end:
        with pytest.raises(OSError, match="not connected"):
            end.send(b"x")
        sender, has_survived = Sender(Transfer(), 2, "in a test", end), threading.Event()
        sender.send(sender.pack(0, "batch"))
        sender._later(has_survived.set)
        assert has_survived.wait(PROMPT) and sender.close(30)


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_the_doctor_finds_processes_without_proc(monkeypatch, execute):
    monkeypatch.setattr(processes, "PROC", "/nonexistent")
    job = execute("sleep", "600")
    assert job.processes() == [job.pid] and harness.is_running(job.pid)
    os.kill(job.pid, signal.SIGKILL)
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)  # This leaves it a zombie.
    assert job.processes() == [] and not harness.is_running(job.pid)
