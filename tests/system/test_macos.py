"""Linux with what macOS lacks hidden, in every interpreter of the job. macOS itself has not run."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
from support import (
    PROMPT,
    Calls,
    all_gone,
    blocked_with_cleanup,
    ctrl_c,
    first,
    indices,
    linux,
    said,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._doctor import parts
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

from torchfix._base import processes, signals, system
processes.PROC = system.PROC = system.SHARED_MEMORY = system.SCRATCH = "/nonexistent"
from torchfix._channel import control, files, framing, writing
from torchfix._adapters.torch import transfer
from torchfix._patching import patches
darwin = type(sys)("sys")
vars(darwin).update(vars(sys), platform="darwin")
control.sys = files.sys = writing.sys = transfer.sys = patches.sys = darwin
framing.HAS_DESCRIPTORS, framing._BUFFER = False, 4096
signals.ASYNCHRONOUS -= {32, 33}  # glibc keeps these.
"""


def large(index):
    return bytes([index]) * (1 << 20)


def run(method):
    multiprocessing.set_start_method(method)
    assert torchfix.status()["fixes"]["shared_memory"]["reason"] == "it needs Linux"
    batches = loader(Calls(4, large), collate_fn=first, num_workers=1)
    assert list(batches) == list(map(large, range(4)))

    signal.signal(signal.SIGTERM, lambda *_: None)
    parts.allow_pinning()
    batches = iter(loader(Samples(12), pin_memory=True, num_workers=1))
    seen = take(batches, 4)
    os.kill(workers_of(batches)[0].pid, signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)
    ctrl_c()
    assert seen + indices(batches) == list(range(12))

    batches = iter(loader(Samples(work=blocked_with_cleanup), timeout=0.1))
    until(lambda: said("busy") == 2)
    with pytest.raises(RuntimeError, match="(?s)timed out.*in blocked"):
        next(batches)
    os.kill(workers_of(batches)[0].pid, signal.SIGKILL)
    all_gone(PROMPT)
    assert said("cleaned") == 1
    with pytest.raises(RuntimeError, match="is killed by signal"):
        next(batches)
    list(loader(Samples(work=parts.blocked), num_workers=1))


@pytest.mark.parametrize("method, hide_poll", [("spawn", ""), ("fork", "1")])
def test_the_promises_hold(execute, tmp_path, method, hide_poll):
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    here = Path(__file__).resolve().parent
    job = execute(
        sys.executable,
        "-c",
        f"import test_macos; test_macos.run({method!r})",
        PYTHONPATH=os.pathsep.join(map(str, [tmp_path, here, *here.parents][:4])),
        HIDE_POLL=hide_poll,
        TORCHFIX_GRACE_SECONDS="1",
    )
    job.wait_for("busy", 3, limit=90)
    os.kill(job.pid, signal.SIGKILL)
    job.workers_gone(PROMPT)
