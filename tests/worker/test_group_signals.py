"""Promise 4: a signal to the process group is the main process's business."""

import _signal
import asyncio
import ctypes
import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    CUT_SHORT,
    GROUP,
    PROMPT,
    allow,
    allow_pinning,
    blocked_with_cleanup,
    fix,
    gated,
    indices,
    job,
    linux,
    posix,
    reads_for_ever,
    said,
    signal_job,
    take,
    until,
    when,
    workers_of,
)

from torchfix._base import processes, system
from torchfix._doctor import experiments, parts
from torchfix._doctor.parts import Samples, loader, say
from torchfix._supervisor import escalation
from torchfix._supervisor.signal_reports import WINDOW


@posix("a SIGTERM that can be handled")
@fix("worker")
def test_sigterm_leaves_time_for_a_checkpoint(launch):
    experiments.sigterm(launch(experiments.checkpoint_on_sigterm))


def signal_group_and_settle(*signums):
    for signum in signums:
        signal_job(signum)
    time.sleep(0.2)  # nothing should happen, so there is no event to wait for


@fix("worker")
@job
@pytest.mark.parametrize("how", ["before", "after", "ignored", "one_shot"])
def test_a_handler_runs_once_and_the_workers_go_on(how):
    def handler(signum, frame):
        say("handler", os.getpid())
        if how == "one_shot":
            signal.signal(signum, signal.SIG_DFL)

    def install():
        for signum in GROUP:
            signal.signal(signum, signal.SIG_IGN if how == "ignored" else handler)

    if how != "after":
        install()
    batches = iter(loader(Samples(20)))
    seen = take(batches, 4)
    install()
    signal_group_and_settle(*GROUP)
    assert seen + indices(batches) == list(range(20))
    assert said("handler") == (0 if how == "ignored" else len(GROUP))


@posix("asyncio's signal handlers")
@fix("worker")
@job
def test_an_asyncio_handler_runs_once():
    async def epoch():
        batches = iter(loader(Samples(20)))
        seen = take(batches, 4)
        signal_group_and_settle(signal.SIGTERM)
        await asyncio.sleep(0.05)
        return seen + indices(batches)

    loop = asyncio.new_event_loop()
    loop.add_signal_handler(signal.SIGTERM, say, "handler")
    assert loop.run_until_complete(epoch()) == list(range(20))
    loop.close()
    assert said("handler") == 1


def preempt(batches):
    """A group's SIGTERM while both workers are in a sample, and then a wait for a batch."""
    until(lambda: said("busy") == 2)
    signal_job(system.TERM)
    with pytest.raises(
        RuntimeError,
        match=f"(?s)since {system.TERM.name}.*has not delivered batch 0.*in (_gated|blocked)",
    ):
        next(batches)


@fix("worker")
@job(TORCHFIX_GRACE_SECONDS="0.2")
@pytest.mark.parametrize("pin", [False, True])
def test_after_a_handled_sigterm_a_long_wait_raises_and_the_iterator_goes_on(pin):
    escalation.TO_CLEAN_UP = 600  # On a busy machine, a spawned worker's exit outlasts this grace.
    allow_pinning()
    signal.signal(system.TERM, lambda *_: None)
    batches = iter(loader(Samples(8, gated()), pin_memory=pin))
    preempt(batches)
    allow()
    assert indices(batches) == list(range(8))


@fix("worker")
@job(TORCHFIX_GRACE_SECONDS="0.2", says=CUT_SHORT)
def test_after_that_error_leaving_the_loop_skips_the_grace():
    signal.signal(system.TERM, lambda *_: None)
    batches = iter(loader(Samples(work=blocked_with_cleanup)))
    preempt(batches)
    batches._torchfix.group.config = batches._torchfix.group.config._replace(grace=600)
    del batches
    assert not said("cleaned")  # As on stock, a SIGTERM raises nothing in a sample.


@linux("/proc")
@job(TORCHFIX_GRACE_SECONDS="0.2", says=CUT_SHORT)
def test_that_error_also_comes_while_the_workers_are_stuck_in_their_set_up():
    signal.signal(signal.SIGTERM, lambda *_: None)
    batches = iter(loader(Samples(), worker_init_fn=reads_for_ever, num_workers=1))
    until(lambda: said("busy") and processes.state(workers_of(batches)[0].pid) == "S")
    os.killpg(0, signal.SIGTERM)
    with pytest.raises(RuntimeError, match="since SIGTERM"):
        next(batches)


@posix("a SIGTERM that can be handled")
@job(TORCHFIX_GRACE_SECONDS="0.1")
@pytest.mark.parametrize("why", ["ignored", "main only", "the dataset's", "long ago"])
def test_a_sigterm_that_would_not_trap_the_program_sets_no_limit(why):
    signal.signal(signal.SIGTERM, signal.SIG_IGN if why == "ignored" else lambda *_: None)
    init = own_handler if why == "the dataset's" else None
    batches = iter(loader(Samples(4, gated()), worker_init_fn=init))
    until(lambda: said("busy") == 2)
    os.kill(os.getpid() if why == "main only" else 0, signal.SIGTERM)
    if why == "long ago":
        time.sleep(0.3)
        batches._torchfix.group.lifecycle._sigterm_at -= 60
    threading.Timer(1, allow).start()
    assert indices(batches) == list(range(4))


def own_handler(worker_id):
    signal.signal(signal.SIGTERM, lambda *_: say("own"))


@posix("a SIGTERM that can be handled")
@job
def test_a_handler_from_worker_init_fn_wins():
    batches = iter(loader(Samples(20), worker_init_fn=own_handler))
    seen = take(batches, 4)
    os.kill(workers_of(batches)[0].pid, signal.SIGTERM)
    until(lambda: said("own"))
    signal_group_and_settle()
    assert seen + indices(batches) == list(range(20))


@job
@pytest.mark.parametrize("work", ["quick", "blocked_in_native_code"])
def test_terminate_ends_a_worker_while_the_program_handles_sigterm(work):
    signal.signal(signal.SIGTERM, print)
    batches = iter(loader(Samples(work=getattr(parts, work)), num_workers=1))
    take(batches, 1) if work == "quick" else until(lambda: said("busy"))
    (worker,) = workers_of(batches)
    worker.terminate()
    worker.join(PROMPT)
    assert not worker.is_alive()


@posix("a SIGTERM that can be handled")
@fix("dead_worker")
@job
def test_kill_ends_one_worker_if_the_program_has_no_handler():
    batches = iter(loader(Samples(work=parts.blocked), num_workers=1))
    when(lambda: said("busy"), os.kill, workers_of(batches)[0].pid, signal.SIGTERM)
    with pytest.raises(RuntimeError, match="is killed by signal: Terminated.*exited unexpectedly"):
        next(batches)


@posix("SIGALRM")
@job
@pytest.mark.parametrize("name", ["SIGALRM", "SIGTERM"])
def test_an_exception_from_the_programs_handler_leaves_the_iterator_usable(name):
    def handler(signum, frame):
        raise TimeoutError if name == "SIGALRM" else SystemExit

    signal.signal(getattr(signal, name), handler)
    batches = iter(loader(Samples(8, gated())))
    with pytest.raises((TimeoutError, SystemExit)):
        when(lambda: said("busy") == 2, os.kill, os.getpid(), getattr(signal, name))
        next(batches)
    allow()
    assert indices(batches) == list(range(8))


def sampler_with_alarm():
    for index in range(12):
        if index == 7:
            os.kill(os.getpid(), signal.SIGALRM)
        yield [index]


@posix("SIGALRM")
@fix("interrupts")
@job
def test_an_exception_from_the_programs_handler_spares_the_sampler():
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    batches, seen = iter(loader(Samples(), batch_sampler=sampler_with_alarm())), []
    with pytest.raises(SystemExit):
        for batch in batches:
            seen.append(batch)
    assert indices([*seen, *batches]) == list(range(12))


def signal_busy_workers(send, prepare=int):
    batches = iter(loader(Samples(8, gated(), first=1)))
    prepare()
    seen = take(batches, 1)
    until(lambda: said("busy") == 2)
    send([worker.pid for worker in workers_of(batches)])
    time.sleep(2 * WINDOW)  # nothing should happen, so there is no event to wait for
    allow()
    assert seen + indices(batches) == list(range(8))


@posix("a SIGTERM that can be handled")
@fix("worker")
@job
def test_workers_are_spared_once_the_wake_up_descriptor_has_been_taken_behind_our_back():
    signal.signal(signal.SIGTERM, lambda *_: None)
    # uvloop binds this function when it is imported, which may be before we wrap it.
    signal_busy_workers(lambda _: signal_job(signal.SIGTERM), lambda: _signal.set_wakeup_fd(-1))


@posix("signals for one process")
@fix("worker")
@job
@pytest.mark.parametrize("order", ["workers first", "main first"])
def test_a_scheduler_may_signal_one_process_after_another(order):
    def send(workers):
        for pid in [*workers, os.getpid()][:: 1 if order == "workers first" else -1]:
            os.kill(pid, signal.SIGTERM)
            time.sleep(WINDOW / 10)

    signal.signal(signal.SIGTERM, lambda *_: None)
    signal_busy_workers(send)


@linux("/proc")
@fix("worker")
@job
def test_a_worker_that_takes_the_jobs_signal_late_is_spared():
    def send(workers):
        os.kill(workers[0], signal.SIGSTOP)  # as a slow disk holds it up
        until(lambda: processes.state(workers[0]) == "T")
        os.killpg(0, signal.SIGTERM)
        time.sleep(2 * WINDOW)
        os.kill(workers[0], signal.SIGCONT)

    signal.signal(signal.SIGTERM, lambda *_: None)
    signal_busy_workers(send)


@posix("a SIGTERM that can be handled")
@fix("worker")
@job(start_method="fork")
@pytest.mark.parametrize(
    "program", ["ignores it", "handles it natively", "blocks it", "keeps the GIL"]
)
def test_busy_workers_are_spared_although_no_handler_of_the_program_runs_soon(program):
    def send(workers):
        if program == "blocks it":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        if program == "keeps the GIL":
            ctypes.PyDLL(None).system(b"trap '' TERM; kill -TERM 0; sleep 1")
        else:
            os.killpg(0, signal.SIGTERM)

    if program == "handles it natively":
        faulthandler.register(signal.SIGTERM, 1)
    else:
        signal.signal(signal.SIGTERM, signal.SIG_IGN if "ignores" in program else lambda *_: None)
    signal_busy_workers(send)


@posix("a SIGTERM that can be handled")
@fix("worker")
@job
def test_a_loader_on_a_thread_is_spared_while_the_main_thread_sleeps():
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads, as stock
    signal.signal(signal.SIGTERM, lambda *_: None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(signal_busy_workers, lambda _: os.killpg(0, signal.SIGTERM)).result()


@posix("a SIGTERM that can be handled")
@job
def test_kill_ends_a_worker_after_an_earlier_sigterm_to_the_main_process():
    signal.signal(signal.SIGTERM, lambda *_: None)
    batches = iter(loader(Samples(work=parts.blocked), num_workers=1))
    until(lambda: said("busy"))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2 * WINDOW)
    os.kill(workers_of(batches)[0].pid, signal.SIGTERM)
    with pytest.raises(RuntimeError, match="is killed by signal: Terminated"):
        next(batches)


AS_PID_ONE = """
import os, sys, threading, torchfix
from torch.utils.data import DataLoader
class Stuck(list):
    def __getitem__(self, index):
        pid = os.getpid()
        threading.Timer(1.5, os.system, [f"kill 1 {pid}"]).start()
        threading.Event().wait()
try:
    list(DataLoader(Stuck([0]), num_workers=1))
except RuntimeError as error:
    print("error", os.getpid(), "Terminated" in str(error))
"""


@linux("a namespace for process ids")
@pytest.mark.once
def test_a_stuck_pid_one_with_no_handler_ends_at_sigterm(execute):
    unshare = ["unshare", "-Urpf", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("cannot make a namespace here")
    settings = {"TORCHFIX_STALL_SECONDS": "0.3", "TORCHFIX_START_METHOD": "fork"}
    job = execute(*unshare, sys.executable, "-c", AS_PID_ONE, **settings)
    assert job.wait_for("error") == "1 True"
