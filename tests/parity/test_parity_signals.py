"""Signals that belong to a dataset or a sampler, on stock torch and with torchfix."""

import _thread
import ctypes
import faulthandler
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from _thread import interrupt_main
from contextlib import suppress

import compare
import pytest
from support import (
    GROUP,
    LONG,
    LONG_GRACE,
    allow,
    gated,
    indices,
    job,
    linux,
    once_released,
    parity,
    posix,
    results,
    said,
    take,
    until,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

WATCHDOGS = {
    "interrupt_main": lambda: _thread.interrupt_main(),
    "imported by name": lambda: interrupt_main(),
    "kill": lambda: os.kill(os.getpid(), signal.SIGINT),
    "pthread_kill": lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT),
}


def under_watchdog(name, index):
    try:
        threading.Timer(0.05, WATCHDOGS[name]).start()
        if name.endswith("kill"):
            os.read(os.pipe()[0], 1)  # a real signal ends a system call too
        for _ in range(300):
            time.sleep(0.01)
    except KeyboardInterrupt:
        return "cut short"


@parity
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[posix("kill")] * n.endswith("kill")) for n in WATCHDOGS]
)
def test_a_datasets_watchdog(name):
    say(results(functools.partial(under_watchdog, name), 2))


def watchdog_then_gate(index):
    under_watchdog("kill", index)
    gated()(index)


@posix("signals for one thread")
@job(**LONG_GRACE)
def test_a_watchdog_is_no_ctrl_c_and_costs_no_grace():
    batches = iter(loader(Samples(work=watchdog_then_gate)))
    until(lambda: said("busy") == 2)
    once_released(batches, lambda: (time.sleep(0.1), allow()))
    del batches
    assert said("loaded") == 2


def signals_itself(signum, index):
    os.kill(os.getpid(), signum)
    time.sleep(0.05)
    return "survived"


@parity(start_method="fork")
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGURG", "SIGTERM"])
def test_a_worker_that_signals_itself(name):
    main = os.getpid()
    signal.signal(getattr(signal, name), lambda *_: say("handler", os.getpid() == main))
    try:
        say(results(functools.partial(signals_itself, getattr(signal, name))))
    except RuntimeError as error:
        say("is killed by signal: Terminated" in str(error) or "unexpectedly" in str(error))
    os._exit(0)  # stock's handler for SIGCHLD would raise the death again


class Reloading(Samples):
    def __init__(self):
        super().__init__(8)
        self.listen()

    def __setstate__(self, state):
        vars(self).update(state)
        self.listen()

    def listen(self):
        signal.signal(signal.SIGUSR1, self.reload)

    def reload(self, signum, frame):
        say("reloaded")


@posix("SIGUSR1")
@parity(LONG)
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.once)])
def test_a_datasets_own_handler_runs_in_its_worker(method):
    multiprocessing.set_start_method(method, force=True)
    batches = iter(loader(Reloading(), num_workers=1))
    seen = take(batches, 2)
    os.kill(workers_of(batches)[0].pid, signal.SIGUSR1)
    until(lambda: said("reloaded"), 5)
    say(seen + indices(batches))


@parity(start_method="fork")
def test_a_worker_still_dumps_its_stack_for_the_programs_faulthandler():
    with open("dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump)
        batches = iter(loader(Samples(1, gated()), num_workers=1))
        until(lambda: said("busy"))
        os.kill(workers_of(batches)[0].pid, signal.SIGUSR1)
        until(lambda: os.path.getsize("dump"), 5)
        allow()
        say(indices(batches))
    os.remove("dump")


def start_timer(worker_id):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)


@parity(start_method="fork")
def test_a_profilers_timer_in_the_workers_while_the_main_process_holds_the_gil():
    batches = iter(loader(range(8), worker_init_fn=start_timer))
    seen = take(batches, 2)
    ctypes.PyDLL(None).usleep(600_000)
    say(seen + indices(batches))


def too_slow(signum, frame):
    raise TimeoutError


def sampler_with_alarm():
    for index in range(8):
        try:
            if index == 5:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                time.sleep(0.1)
        except TimeoutError:
            continue
        yield [index]


def sampler_with_watchdog():
    for index in range(8):
        try:
            if index == 5:
                interrupt_main()
                time.sleep(0.1)
        except KeyboardInterrupt:
            continue
        yield [index]


@posix("SIGALRM")
@parity
@pytest.mark.parametrize("sampler", ["sampler_with_alarm", "sampler_with_watchdog"])
def test_an_exception_that_the_sampler_catches(sampler):
    signal.signal(signal.SIGALRM, too_slow)
    say(indices(loader(range(8), batch_sampler=globals()[sampler]())))


def slow_at_6(index):
    time.sleep(600 * (index == 6))
    return [index]


@posix("SIGALRM")
@parity
def test_an_alarm_that_the_loop_catches_leaves_an_iterator_that_goes_on():
    signal.signal(signal.SIGALRM, too_slow)
    batches = iter(loader(range(12), batch_sampler=map(slow_at_6, range(12))))
    seen = take(batches, 2)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with suppress(TimeoutError):
        next(batches)
    say(seen + indices(batches))


def signal_state(pid="self"):
    """Of the signals below 32. The C library and our stack dumps use those above."""
    with open(f"/proc/{pid}/status") as status:
        words = [line.split() for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    return [f"{name}{int(bits, 16) & 0x7FFFFFFF:x}" for name, bits in words]


def children(index=0):
    """What a subprocess and a forked child inherit, and what SIGTERM then does to them."""
    process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    found = [signal_state(process.pid)[:2]]
    process.stdin.close()
    process.wait()
    reader, writer = os.pipe()
    if os.fork() == 0:
        handlers = [getattr(h, "__name__", None) for h in map(signal.getsignal, GROUP)]
        os.write(writer, repr([signal_state()[:2], handlers, signal.set_wakeup_fd(-1)]).encode())
        os._exit(0)
    found += [os.read(reader, 4096), os.wait()[1]]
    for _ in range(5):  # with no pause, the signal comes before the child has run
        child = os.fork()
        if child == 0:
            time.sleep(0.2)
            os._exit(7)
        os.kill(child, signal.SIGTERM)
        found.append(os.waitpid(child, 0)[1])
    return found


def children_at_exit(worker_id):
    multiprocessing.util.Finalize(None, lambda: say(children()), exitpriority=0)


@linux("/proc")
@parity(start_method="fork", PYTHONWARNINGS="ignore")
@pytest.mark.parametrize("program", ["default", "handles", "ignores", "blocks"])
def test_signals_in_a_datasets_children(program):
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # for its own fork beside threads
    if program == "blocks":
        signal.pthread_sigmask(signal.SIG_BLOCK, [*GROUP, signal.SIGURG])
    for signum in GROUP if program in ("handles", "ignores") else ():
        signal.signal(signum, say if program == "handles" else signal.SIG_IGN)
    say(results(children, worker_init_fn=children_at_exit))


SPAWNING = """
import multiprocessing, os, signal, subprocess, sys, time, warnings
from _thread import interrupt_main
if os.environ.get("TORCHFIX_DISABLE") != "1":
    import torchfix
warnings.simplefilter("ignore")

def child(where):
    masks = subprocess.check_output(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    pid = os.fork()
    if pid == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(7)
    print(where, masks, os.waitpid(pid, 0)[1], flush=True)
    try:
        interrupt_main()
        time.sleep(1)
    except KeyboardInterrupt:
        print("and its watchdog works", flush=True)

class Data(list):
    def __setstate__(self, state):
        child("unpickled")
    def __getitem__(self, index):
        child("loading")
        return index

if __name__ == "__main__":
    from torch.utils.data import DataLoader
    multiprocessing.set_start_method(sys.argv[1])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    data = Data([0])
    data.state = 1
    list(DataLoader(data, num_workers=1, collate_fn=len))
else:
    child("imported")
"""


@linux("/proc")
@pytest.mark.once
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_signals_in_the_children_of_a_worker_that_is_still_starting(execute, tmp_path, method):
    script = tmp_path / "train.py"
    script.write_text(SPAWNING)
    compare.compare(functools.partial(execute, sys.executable, script, method), 90)
