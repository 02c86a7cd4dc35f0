"""What the torch tests share, beyond the doctor's parts."""

import ctypes
import functools
import glob
import inspect
import json
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch

from tools.mounts import mount_shared_memory
from torchfix._base.system import IS_FREE_THREADED
from torchfix._doctor import parts
from torchfix._doctor.harness import KILL, TICK, Job, is_running
from torchfix._doctor.parts import Samples, index_of, loader, say

if os.name == "posix":
    import fcntl
    import resource
else:
    fcntl = resource = None

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_NAMES = "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2" if os.name == "posix" else "SIGINT SIGBREAK"
GROUP = tuple(getattr(signal, name) for name in _NAMES.split())
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
FREEZES = sys.version_info >= (3, 7) and not IS_FREE_THREADED  # whether `inherited_garbage` works
OPTIONS = set(inspect.signature(torch.utils.data.DataLoader.__init__).parameters)
Iterable = getattr(torch.utils.data, "IterableDataset", object)

DEFAULT_CONTEXT = type(multiprocessing.get_context("fork" if os.name == "posix" else "spawn"))
MODULE = torch.utils.data.dataloader
ITERATOR = getattr(MODULE, "_MultiProcessingDataLoaderIter", None) or MODULE._DataLoaderIter

persistent = pytest.mark.skipif("persistent_workers" not in OPTIONS, reason="needs torch 1.7")
iterable = pytest.mark.skipif(Iterable is object, reason="needs torch 1.2")
by_value = pytest.mark.skipif(sys.version_info < (3, 8), reason="needs Python 3.8")
fix = pytest.mark.fix
job = pytest.mark.job
parity = pytest.mark.parity
posix = pytest.mark.posix
linux = pytest.mark.linux
native = pytest.mark.native
freezes = pytest.mark.skipif(not FREEZES, reason="needs a gc.freeze that copies nothing")
many_threads = pytest.mark.skipif(IS_FREE_THREADED, reason="faulthandler stops at 100 threads")
gil_stacks = native("the kernel's counts, for the stack of a process that holds the GIL")
CUT_SHORT = "torchfix: DataLoader workers were stopped at the end of their grace."
# How the error of a worker that got KILL gives the cause.
KILLED = "is killed by signal: Killed" if os.name == "posix" else "with exit code 15"

# The quicker of the two methods that pickle a worker's arguments.
PICKLING = "forkserver" if os.name == "posix" else "spawn"
LARGE = 40_000  # floats: too many to travel in a message's bytes
PROMPT = 4.0  # seconds: less than the grace, and than torch's own time-outs
if os.name == "nt":
    Job.patience = 300.0  # Under Wine on a busy machine, each new process imports torch for 15 s.
LONG = 4 * Job.patience  # for a job of many steps
LOGGED = {"TORCHFIX_LOG_FILE": "events"}
LONG_GRACE = {"TORCHFIX_GRACE_SECONDS": "600"}


class Stream(Iterable):
    """Each worker yields its share of range(size), in step with the others."""

    def __init__(self, size, work=parts.quick):
        self.size, self.work = size, work

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        try:
            for index in range(info.id, self.size, info.num_workers):
                self.work(index)
                yield torch.full((4,), float(index))
        finally:
            say("closed")


class Calls(Samples):
    """Sample i is what `function(i)` returns."""

    def __init__(self, size, function):
        self.size, self.function = size, function

    def __getitem__(self, index):
        return self.function(index)


def results(function, size=1, **options):
    """What `function` returns in a worker, for each index."""
    options = {"num_workers": 1, "collate_fn": first, **options}
    return list(loader(Calls(size, function), **options))


def indices(batches):
    return [index_of(batch) for batch in batches]


def take(batches, count):
    return [index_of(next(batches)) for _ in range(count)]


def workers_of(iterator):
    return list(getattr(iterator, "_workers", None) or iterator.workers)


def queue_of(iterator):
    return getattr(iterator, "_data_queue", None) or iterator.data_queue


def first(samples):
    return samples[0]


def descriptors():
    return len(os.listdir("/proc/self/fd")) - 1


def large(value, size=LARGE):
    return torch.full((size,), float(value))


class Large(Samples):
    """Its batches travel in segments."""

    def __getitem__(self, index):
        return large(super().__getitem__(index)[0])


def share_first(samples):
    """A collate function whose batch travels in torch's own shared memory."""
    return samples[0].share_memory_()


def file_of(thing):
    """The device, inode and name of the file that is mapped under a tensor or an array."""
    address = thing.data_ptr() if torch.is_tensor(thing) else thing.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            if start <= address < end:
                return tuple(line.split()[3:6])


def segments_of(pid):
    """By inode, the bytes in each segment that a process has open, or has mapped and touched."""
    sizes = {}
    with open(f"/proc/{pid}/smaps") as maps:
        found = re.findall(r"(?s)(\d+) +/memfd:torchfix .*?Rss: +(\d+)", maps.read())
    for inode, kilobytes in found:
        sizes[int(inode)] = max(sizes.get(int(inode), 0), int(kilobytes) << 10)
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError):
            if os.readlink(path).startswith("/memfd:torchfix "):
                sizes[os.stat(path).st_ino] = os.stat(path).st_size
    return sizes


def share_by_file(worker_id):
    torch.multiprocessing.set_sharing_strategy("file_system")
    parts.announce(worker_id)


def share_one_tensor():
    share_by_file(0)
    torch.zeros(1).share_memory_()


def mount_once():
    say("mounted", mount_shared_memory(1))


def small_shm(megabytes=16):
    """For a job whose test uses the fixture `can_mount`."""
    assert mount_shared_memory(megabytes)


def limit_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def until(condition, limit=0):
    deadline = time.monotonic() + (limit or Job.patience)
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(TICK)


def all_gone(limit=0, but=None):
    """Wait until there is no child, and one thread besides those that are named `but`."""

    def threads():
        return sum(thread.name != but for thread in threading.enumerate())

    until(lambda: not multiprocessing.active_children() and threads() == 1, limit)


def said(word):
    """From inside a job: how many lines that begin with this word it has said."""
    with open("out") as out:
        return sum(line.split()[:1] == [word] for line in out)


def signal_job(signum):
    """From inside a job: signal all of its processes, as a terminal does."""
    if os.name == "posix":
        os.killpg(0, signum)
    elif signum == signal.SIGINT:
        os.kill(0, signal.CTRL_C_EVENT)
    else:
        # Wine 8's console has no Ctrl-Break, so start the thread that a console would start.
        kernel, routine = ctypes.windll.kernel32, ctypes.windll.kernelbase.CtrlRoutine
        for process in [-1, *(child.sentinel for child in multiprocessing.active_children())]:
            arguments = None, 0, routine, int(signal.CTRL_BREAK_EVENT), 0, None
            assert kernel.CreateRemoteThread(ctypes.c_void_p(process), *arguments)


def signal_main(signum):
    """From inside a job: signal its main process alone."""
    if os.name == "posix":
        os.kill(os.getpid(), signum)
    else:
        signal.raise_signal(signum)


def ctrl_c():
    """From inside a job: press Ctrl-C, and catch the interrupt."""
    with pytest.raises(KeyboardInterrupt):
        signal_job(signal.SIGINT)
        time.sleep(Job.patience)


def when(condition, action, *args):
    threading.Thread(target=lambda: (until(condition), action(*args)), daemon=True).start()


def once_released(batches, action, *args):
    """Leaving a loop waits, so what a test does meanwhile is done on a thread."""
    lifecycle = batches._torchfix.group.lifecycle
    when(lambda: lifecycle.is_stop_requested, action, *args)


def events(folder=".", name="events"):
    """The lines of TORCHFIX_LOG_FILE."""
    path = os.path.join(str(folder), name)
    with open(path if os.path.exists(path) else os.devnull) as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


def command_line(*words):
    return [sys.executable, "-m", "_torchfix_entry", *map(str, words)]


def run_command(*words, prefix=()):
    """Run `torchfix-dataloader` to its end."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "universal_newlines": True}
    env = {**os.environ, "PYTHONPATH": ROOT}
    return subprocess.run([*prefix, *command_line(*words)], env=env, timeout=60, **options)


def profile(pid, seconds):
    """The processes in the JSON of `profile`."""
    done = run_command("profile", pid, "--seconds", seconds, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["processes"]


def print_no_events():
    logging.getLogger("torchfix").addHandler(logging.NullHandler())


def gone(workers):
    return not any(is_running(worker.pid) for worker in workers)


def _gated(gate, index):
    say("busy", os.getpid())
    parts.wait_for(gate)
    say("loaded", index)


def gated(gate="go"):
    """Work that lasts until a file exists."""
    return functools.partial(_gated, gate)


def _dies_at(targets, times, index):
    if index in targets and said(f"died{index}") < times:
        say(f"died{index}")
        os.kill(os.getpid(), KILL)


def dies_at(*targets, times=1):
    """Work that kills its worker at each of these samples, the first so many times."""
    return functools.partial(_dies_at, targets, times)


def skipping_errors(batches):
    """The indices and the errors' texts of a loop that skips each batch that fails."""
    iterator, seen, errors = iter(batches), [], []
    while len(errors) < 50:
        try:
            seen.append(index_of(next(iterator)))
        except StopIteration:
            return seen, errors
        except RuntimeError as error:
            errors.append(str(error))
    raise AssertionError(f"the loop does not end: {errors[-1]}")


def allow(gate="go"):
    open(gate, "w").close()


def start_many_threads():
    """More than faulthandler prints."""
    for _ in range(110):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()


def blocked_with_cleanup(index):
    try:
        parts.blocked(index)
    finally:
        say("cleaned")


def keeps_the_gil(index):
    """Unlike `blocked_in_native_code`, this leaves SIGTERM alone."""
    parts.block_with_the_gil(lambda: say("busy", os.getpid()))


def reads_for_ever(index):
    say("busy", os.getpid())
    os.read(os.pipe()[0], 1)  # restarted after a signal, so no handler in Python runs


def _fake_pin(tensor, *args, **kwargs):
    pinned = tensor.clone()
    pinned.fake_pin = True
    return pinned


def allow_pinning():
    """Without a GPU, stand in for the device calls alone, so that the real pin thread runs."""
    parts.ignore_hardware_warnings()
    if torch.cuda.is_available():
        return
    torch.Tensor.pin_memory = _fake_pin
    torch.Tensor.is_pinned = lambda self: hasattr(self, "fake_pin")
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = lambda device: None
    if hasattr(torch, "accelerator"):
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda *args, **kwargs: torch.device("cuda")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda device: None
