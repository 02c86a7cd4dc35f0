"""A signal that the main process did not get acts in a worker as on stock, whoever sent it."""

import _thread
import asyncio
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import compare
import pytest
import torch
from support import (
    RELEASE,
    Calls,
    Iterable,
    first,
    indices,
    iterable,
    keeps_the_gil,
    linux,
    parity,
    posix,
    reads_for_ever,
    results,
    said,
    take,
    when,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = posix("signals for one process")

SENDERS = {
    "raise": lambda: ctypes.CDLL(None)["raise"](signal.SIGTERM),  # as numba's OpenMP layer
    "kill": lambda: ctypes.CDLL(None).kill(os.getpid(), signal.SIGTERM),
    "child": lambda: subprocess.call(["sh", "-c", "kill $PPID"]),
}


def gives_up(sender, index):
    SENDERS[sender]()
    return "garbage"


def say_what_comes(batches):
    try:
        for batch in batches:
            say("batch", batch)
    except RuntimeError as error:
        say("error", "DataLoader worker" in str(error))
    os._exit(0)  # stock's handler for SIGCHLD would raise the death again


@parity(start_method="fork")
@pytest.mark.parametrize(
    "program, sender",
    [
        *(("handles", sender) for sender in SENDERS),
        ("uses asyncio", "child"),
        pytest.param("ignores", "raise", marks=linux("the sender of a signal")),
        pytest.param("ignores", "kill", marks=linux("the sender of a signal")),
    ],
)
def test_a_sigterm_for_one_worker_is_an_error_and_never_a_wrong_batch(program, sender):
    signal.signal(signal.SIGTERM, signal.SIG_IGN if program == "ignores" else lambda *_: None)
    if program == "uses asyncio":
        LOOPS.append(asyncio.new_event_loop())
        LOOPS[0].add_signal_handler(signal.SIGTERM, int)
    say_what_comes(loader(Calls(4, functools.partial(gives_up, sender)), num_workers=1, timeout=20))


LOOPS = []


@parity(start_method="fork")
@pytest.mark.parametrize("work", ["keeps_the_gil", "reads_for_ever"])
def test_kill_ends_a_stuck_worker_although_the_program_handles_sigterm(work):
    signal.signal(signal.SIGTERM, lambda *_: None)
    batches = iter(
        loader(
            Samples(work=keeps_the_gil if work == "keeps_the_gil" else reads_for_ever),
            num_workers=1,
        )
    )
    kill = f"sleep 0.2; kill {workers_of(batches)[0].pid}"  # Stock treats its parent's differently.
    # The shell stays until the job ends. If it exited with the worker, their two SIGCHLDs could
    # merge into one for the thread that started it, and stock torch 1.0 would wait for ever.
    call = functools.partial(subprocess.call, stdin=subprocess.PIPE)
    when(lambda: said("busy"), call, ["sh", "-c", f"{kill}; read line"])
    say_what_comes(batches)


def too_slow(signum, frame):
    raise TimeoutError


def under_own_handler(index):
    before = signal.signal(signal.SIGUSR1, too_slow)
    try:
        os.kill(os.getpid(), signal.SIGUSR1)
        parts.wait_for_signal()
    except TimeoutError:
        signal.signal(signal.SIGUSR1, before)
        return ctypes.CDLL(None).usleep(900_000)  # It is not 0 if another signal has come.


@parity(start_method="fork")
def test_a_handler_that_the_dataset_has_for_one_sample():
    say(results(under_own_handler))


def under_watchdog(index):
    try:
        _thread.interrupt_main()
        ctypes.pythonapi.PyErr_CheckSignals()  # See `Results.put`.
    except KeyboardInterrupt:
        return "cut short"


@linux("the sender of a signal")
@parity(start_method="fork")
def test_a_watchdog_in_a_loader_that_another_thread_has_started():
    on_a_thread(lambda: say(results(under_watchdog)))


@pytest.mark.skipif(RELEASE < (1, 1), reason="stock notices a death only on the main thread")
@linux("the sender of a signal")
@parity(start_method="fork")
def test_a_librarys_sigterm_in_a_loader_that_another_thread_has_started():
    signal.signal(signal.SIGTERM, lambda *_: None)
    batches = loader(Calls(4, functools.partial(gives_up, "raise")), num_workers=1)
    on_a_thread(lambda: say_what_comes(batches))


def on_a_thread(work):
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


# Handlers that the dataset depends on.


class Flag:
    is_set = False

    def set(self, *_):
        self.is_set = True

    __call__ = set


IS_STOPPED = False


def stop_globally(signum, frame):
    global IS_STOPPED
    IS_STOPPED = True


class Feed(Iterable):
    def __init__(self, flag, event):
        self.parts = {"flags": [flag], "event": event}

    def __iter__(self):
        while not (self.parts["flags"][0].is_set or self.parts["event"].is_set() or IS_STOPPED):
            time.sleep(0.005)
            yield 0


def stream_until(signum, kind, workers):
    flag, event = Flag(), threading.Event()
    handlers = {
        "method": flag.set,
        "object": flag,
        "partial": functools.partial(Flag.set, flag),
        "event": lambda *_: event.set(),
        "global": stop_globally,
    }
    signal.signal(signum, handlers[kind])
    for step, _ in enumerate(loader(Feed(flag, event), num_workers=workers)):
        assert step < 1000, "the stream has not ended"
        if step == 4:
            os.killpg(0, signum)
    say("ended")


@iterable
@parity(start_method="fork")
@pytest.mark.parametrize("kind", ["method", "object", "partial", "event", "global"])
def test_a_stop_flag_ends_a_stream(kind):
    stream_until(signal.SIGINT, kind, 2)


@iterable
@pytest.mark.job(start_method="fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_flag_for_sigterm_ends_a_stream_as_without_workers(workers):
    stream_until(signal.SIGTERM, "method", workers)


class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)

    def save(self, signum, frame):
        say("saved")


@pytest.mark.job(start_method="fork")
@pytest.mark.parametrize("name, is_held", [("SIGTERM", True), ("SIGUSR1", False)])
def test_a_trainers_checkpoint_is_saved_once(name, is_held):
    trainer, dataset = Trainer(), Samples(20)
    dataset.trainer = trainer if is_held else None
    signal.signal(getattr(signal, name), trainer.save)
    batches = iter(loader(dataset))
    seen = take(batches, 2)
    os.killpg(0, getattr(signal, name))
    assert seen + indices(batches) == list(range(20)) and said("saved") == 1


# The main process's wake-up descriptor.


@parity
@pytest.mark.parametrize("sets_it", ["before", "meanwhile"])
@pytest.mark.parametrize("drops_it", ["here", "on a thread"])
def test_the_programs_wake_up_descriptor_gets_each_signal_once(sets_it, drops_it):
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.signal(signal.SIGUSR1, lambda *_: None)

    def hear():
        os.kill(os.getpid(), signal.SIGUSR1)
        numbers = iter(lambda: reader.recv(1)[0], None)
        return next(number for number in numbers if number != signal.SIGCHLD)

    if sets_it == "before":
        signal.set_wakeup_fd(writer.fileno())
    held = [iter(loader(range(9), collate_fn=first))]
    say(signal.set_wakeup_fd(writer.fileno()) in (-1, writer.fileno()), hear())  # trio checks this.
    thread = threading.Thread(target=held.clear)
    thread.run() if drops_it == "here" else (thread.start(), thread.join())
    say(hear(), signal.set_wakeup_fd(-1) == writer.fileno())


HELPER = """
import subprocess
helper = subprocess.Popen(["sleep", "9"])
helper.terminate()
print("helper", helper.wait(), flush=True)
"""
PRELOADING = """
import multiprocessing, os
if os.environ.get("TORCHFIX_DISABLE") != "1":
    import torchfix
if __name__ == "__main__":
    from torch.utils.data import DataLoader
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["tools"])
    print("batches", list(DataLoader(range(2), num_workers=1, collate_fn=sum)))
"""


@pytest.mark.once
def test_a_helper_that_the_fork_servers_imports_start_can_be_terminated(execute, tmp_path):
    (tmp_path / "tools.py").write_text(HELPER)
    (tmp_path / "train.py").write_text(PRELOADING)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(os.path.dirname(compare.__file__))])
    run = functools.partial(execute, sys.executable, tmp_path / "train.py", PYTHONPATH=path)
    compare.compare(run, 90)
