"""What Windows makes hard. Most of these run on every platform, with spawned workers."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from unittest import mock

import pytest
from support import (
    LONG,
    LONG_GRACE,
    PROMPT,
    RELEASE,
    Calls,
    all_gone,
    allow,
    ctrl_c,
    first,
    fix,
    indices,
    job,
    parity,
    queue_of,
    results,
    said,
    signal_job,
    until,
    when,
    workers_of,
)

import torchfix
from torchfix._base import system
from torchfix._doctor import parts
from torchfix._doctor.harness import KILL, is_running
from torchfix._doctor.parts import Samples, loader, say
from torchfix._supervisor import escalation

SPAWN = {"start_method": "spawn"}
windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")


@pytest.mark.once
@job(**SPAWN, **LONG_GRACE)
def test_an_epoch_ends_with_each_worker_exiting_by_itself():
    batches = iter(loader(Samples(4)))
    workers = workers_of(batches)
    assert indices(batches) == list(range(4))
    assert [worker.exitcode for worker in workers] == [0, 0]
    all_gone(PROMPT)


@windows
@job(LONG)
def test_more_workers_than_one_wait_takes_handles():
    """One wait takes 63. Under Wine, each worker needs up to 200 MB."""
    escalation.DEFAULT_GRACE = 600  # They take over 5 s to exit, which would be reported.
    assert indices(loader(Samples(140), num_workers=70)) == list(range(140))
    assert said("worker") == 70


@windows
@job
def test_a_loader_that_cannot_have_its_sockets_is_left_stock():
    assert (system.obstacle(500), system.obstacle(501)) == (None, "it has more than 500 workers")
    socket.socket = mock.Mock(side_effect=RuntimeError)  # as pytest-socket does
    assert indices(loader(Samples(2), num_workers=1)) == [0, 1]
    (entry,) = torchfix.status()["loaders"]
    assert not entry["on"] and "cannot have sockets" in entry["reason"]


def end_by_default_action():
    batches = iter(loader(Samples(work=parts.blocked_in_native_code), num_workers=1))
    until(lambda: said("busy"))
    signal_job(system.TERM)
    time.sleep(PROMPT)
    say("survived", batches)


@pytest.mark.skipif(
    os.name == "nt" and RELEASE >= (2, 0),
    reason="under Wine, stock torch 2.14 can hang in ExitProcess after a Ctrl-Break",
)
def test_a_request_to_end_that_nobody_handles_ends_every_process(launch):
    job = launch(end_by_default_action)
    job.finish([-signal.SIGTERM, 0xC000013A, 0])  # The last is Wine's.
    assert job.said("busy") and not job.said("survived")


def waits_on_a_pipe(index):
    reader, writer = multiprocessing.Pipe()
    when(lambda: os.path.exists("go"), writer.send, index)
    say("busy")
    assert reader.recv() == index


@fix("worker")
@job
def test_a_sample_that_waits_on_a_pipe_goes_on_after_a_caught_ctrl_c():
    batches = iter(loader(Samples(3, waits_on_a_pipe), num_workers=1))
    until(lambda: said("busy"))
    ctrl_c()
    time.sleep(0.3)  # for the worker's own handler, which says nothing
    allow()
    assert indices(batches) == [0, 1, 2]


@job(**LONG_GRACE)
def test_ctrl_c_in_a_sampler_that_waits_on_a_pipe_is_a_plain_interrupt():
    def sampler():
        yield from ([index] for index in range(4))
        reader, writer = multiprocessing.Pipe()
        threading.Timer(0.2, signal_job, [signal.SIGINT]).start()
        reader.recv()

    batches = iter(loader(Samples(), batch_sampler=sampler(), num_workers=1))
    with pytest.raises(KeyboardInterrupt) as caught:
        list(batches)
    assert caught.value.__context__ is None
    with pytest.raises(RuntimeError, match="cannot go on"):
        list(batches)


def starts_a_server(index):
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    say("server", subprocess.Popen([sys.executable, "-c", code]).pid)
    parts.blocked(index)


def serve_and_wait():
    list(loader(Samples(work=starts_a_server), num_workers=1))


@fix("worker")
def test_a_killed_parent_takes_its_worker_but_not_the_datasets_own_process(launch):
    job = launch(serve_and_wait)
    job.wait_for("busy")
    os.kill(job.pid, KILL)
    job.workers_gone(PROMPT)
    time.sleep(0.3)  # Nothing should happen.
    assert is_running(int(job.wait_for("server")))


@windows
@parity
def test_a_native_handler_in_front_of_pythons_stays():
    def read():
        action = (ctypes.c_size_t * 1)()
        system.sigaction(signal.SIGINT, None, action)
        return action[0]

    native = ctypes.cast(ctypes.windll.kernel32.GetCurrentProcessId, ctypes.c_void_p).value
    system.sigaction(signal.SIGINT, [native], None)
    for _ in loader(Samples(2), num_workers=1):
        say("stays", read() == native)


def recovers_and_then(action, index):
    with pytest.raises(OSError, match="access violation"):
        ctypes.string_at(1)
    os._exit(5) if action == "exit" else faulthandler._read_null()


@windows
@job
@pytest.mark.parametrize("action", ["exit", "crash"])
def test_only_an_exception_that_has_ended_the_worker_is_called_a_crash(action):
    with pytest.raises(RuntimeError) as caught:
        results(partial(recovers_and_then, action))
    for words in ("(0xC0000005)", "a crash in native code", "in recovers_and_then"):
        assert (words in str(caught.value)) == (action == "crash")


@windows
@job
def test_the_status_file_goes_with_the_iterator():
    before = set(os.listdir(system.SCRATCH))
    batches = iter(loader(Samples(), num_workers=1))
    (name,) = set(os.listdir(system.SCRATCH)) - before
    del batches
    assert name not in os.listdir(system.SCRATCH)


def kill_and_fail(pid):
    os.kill(pid, KILL)
    raise RuntimeError("Couldn't open shared event")


class GoesWithItsWorker:
    def __init__(self, index):
        self.pid = os.getpid()

    def __reduce__(self):
        return kill_and_fail, (self.pid,)


@windows
@job
def test_a_batch_whose_memory_has_gone_with_its_worker_is_that_workers_death():
    with pytest.raises(RuntimeError, match="(?s)exited unexpectedly.*worker 0"):
        results(GoesWithItsWorker)


class SaysWhenRebuilt:
    def __init__(self, index):
        pass

    def __reduce__(self):
        return say, ("rebuilt",)


@windows
@job
def test_a_batch_that_is_left_over_is_not_rebuilt():
    """If its worker has gone, torch holds the GIL for seconds while it words the error."""
    batches = iter(loader(Calls(4, SaysWhenRebuilt), num_workers=1, collate_fn=first))
    next(batches)
    queue = queue_of(batches)
    until(lambda: not queue.empty())
    del batches
    all_gone()
    assert said("rebuilt") == 1
