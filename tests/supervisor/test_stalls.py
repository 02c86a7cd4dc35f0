"""Promise 10: no silent hang, and no report where there is no hang."""

import ctypes
import faulthandler
import logging
import multiprocessing
import os
import pdb
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    CUT_SHORT,
    allow,
    allow_pinning,
    fix,
    gated,
    gil_stacks,
    indices,
    job,
    linux,
    native,
    results,
    said,
    until,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say
from torchfix._reports import gather
from torchfix._supervisor import supervisor

SOON = {"TORCHFIX_STALL_SECONDS": "0.4"}
LOCK = threading.Lock()


def needs_lock(index):
    with LOCK:
        pass


def fork_with_lock_held(workers=2):
    with LOCK:
        batches = iter(loader(Samples(work=needs_lock), num_workers=workers, batch_size=2))
    say("first", parts.index_of(next(batches)), multiprocessing.get_start_method(allow_none=True))


@native("/proc/PID/syscall or wchan")
@fix("stall_report")
def test_a_lock_held_across_fork_is_named_with_its_cure(launch):
    job = launch(fork_with_lock_held, 6, start_method="fork", RANK="3", **SOON)
    job.until(lambda: "Workers 0-5 are asleep" in job.stderr, "report of all workers together")
    text = job.stderr
    assert "torchfix: rank 3: DataLoader has waited" in text
    assert "has not delivered batch 0, of sample indices [0, 1]. It is loading sample 0" in text
    assert any(f"Worker 0 (pid {pid})" in text for pid in job.workers)
    assert "in needs_lock\n      with LOCK:" in text
    assert "TORCHFIX_START_METHOD=spawn" in text


def test_the_start_method_setting_cures_it_and_leaves_the_default_alone(launch):
    job = launch(fork_with_lock_held, 1, start_method="", TORCHFIX_START_METHOD=" Spawn ")
    assert job.wait_for("first") == "0 None"
    job.finish()


@job(TORCHFIX_START_METHOD="spawn")
def test_a_dataset_that_does_not_pickle_names_the_setting():
    parts.warnings.simplefilter("ignore")  # from 2.10 torch warns as well
    with pytest.raises(Exception, match="(?s)pickle.*TORCHFIX_START_METHOD=spawn"):
        iter(loader([LOCK]))


def reads_dead_pipe(index):
    os.read(os.pipe()[0], 1)


def spins_in_native_code(index):
    lock = ctypes.c_int()
    libc = ctypes.PyDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))


def wait_on(work, timeout=0):
    work = globals().get(work) or getattr(parts, work)
    try:
        list(loader(Samples(work=work, first=1), num_workers=1, timeout=timeout))
    except RuntimeError as error:
        say("error", str(error).replace("\n", " | "))


@fix("stall_report")
@pytest.mark.parametrize(
    "work, activity",
    [
        pytest.param("blocked_in_native_code", "asleep", marks=gil_stacks),
        pytest.param("spins_in_native_code", "using the CPU", marks=gil_stacks),
        ("reads_dead_pipe", "asleep"),
    ],
)
def test_the_report_has_the_workers_stack(launch, work, activity):
    # A spawned worker would use the CPU for its imports within the report's period.
    job = launch(wait_on, work, start_method="fork", **SOON)
    job.until(lambda: f"in {work}\n" in job.stderr, "stack")
    assert f"(pid {job.workers[0]}) is {activity}:" in job.stderr
    assert ("TORCHFIX_START_METHOD" in job.stderr) == (work == "blocked_in_native_code")


MUTEX, SHARED = ctypes.create_string_buffer(64), {}


def needs_native_lock(index):
    ctypes.CDLL(None).pthread_mutex_lock(MUTEX)


def needs_pool_of_main(index):
    SHARED["pool"].submit(int).result()


def waits_for_own_thread(index):
    ThreadPoolExecutor(1).submit(reads_dead_pipe, index).result()


def waits_with_a_timeout(index):
    threading.Event().wait(600)


def waits_for_other_process(index):
    SHARED["lock"].acquire()


def hands_work_to_own_thread(index):
    pool = ThreadPoolExecutor(1)
    say("busy")
    while True:
        pool.submit(int).result()


def fork_with_all_held(work, timeout=0):
    supervisor._DEADLOCK_CHECK = float(os.environ.get("CHECK", supervisor._DEADLOCK_CHECK))
    parts.warnings.simplefilter("ignore", DeprecationWarning)
    SHARED.update(pool=ThreadPoolExecutor(1), lock=multiprocessing.Lock())
    for each in (needs_native_lock, needs_pool_of_main, waits_for_other_process):
        each(0)
    wait_on(work, timeout)


@fix("stall_report")
@pytest.mark.parametrize(
    "work, is_inherited",
    [
        ("needs_native_lock", True),
        ("needs_pool_of_main", True),
        ("waits_for_own_thread", False),
        ("waits_with_a_timeout", False),
        ("waits_for_other_process", False),
    ],
)
@native("/proc/PID/syscall or wchan")
def test_only_a_wait_that_nothing_can_end_is_blamed_on_fork(launch, work, is_inherited):
    job = launch(fork_with_all_held, work, start_method="fork", **SOON)
    job.until(lambda: f"in {work}\n" in job.stderr and "TORCHFIX_" in job.stderr, "report")
    assert ("inherited locked" in job.stderr) == is_inherited
    assert ("TORCHFIX_START_METHOD" in job.stderr) == is_inherited


@native("/proc/PID/syscall or wchan")
@linux("/proc")
@fix("stall_report")
def test_a_deadlock_is_reported_soon_by_default_and_no_longer_grace_is_advised(launch):
    env = {"start_method": "fork", "TORCHFIX_GRACE_SECONDS": "0.5"}
    job = launch(fork_with_all_held, "needs_pool_of_main", 6, **env)
    job.until(lambda: job.status is not None, "exit")
    stall, _, stop = job.stderr.partition(CUT_SHORT)
    assert "The run goes on" in stall and "TORCHFIX_START_METHOD=spawn" in stall
    assert "TORCHFIX_START_METHOD=spawn" in stop and "TORCHFIX_GRACE_SECONDS" not in stop


@linux("/proc")
@job(start_method="fork", says=CUT_SHORT, TORCHFIX_GRACE_SECONDS="0")
def test_two_threads_that_hand_work_back_and_forth_are_no_deadlock():
    batches = iter(loader(Samples(work=hands_work_to_own_thread), num_workers=1))
    until(lambda: said("busy"))
    assert not any(gather.has_deadlock(batches._torchfix.group) for _ in range(3000))


@pytest.mark.once
@pytest.mark.parametrize("work", ["waits_with_a_timeout", "waits_for_other_process"])
def test_a_worker_that_is_only_slow_is_not_reported_early(launch, work):
    env = {"start_method": "fork", "CHECK": "0.01", "TORCHFIX_GRACE_SECONDS": "0"}
    job = launch(fork_with_all_held, work, 1.5, **env)
    job.until(lambda: job.status is not None, "exit")
    assert job.said("error") and "The run goes on" not in job.stderr
    assert "raise TORCHFIX_GRACE_SECONDS" in job.stderr


@gil_stacks
@linux("the stack of a worker that holds the GIL")
@fix("stall_report")
def test_a_timeout_keeps_torchs_words_and_adds_the_facts(launch):
    job = launch(wait_on, "blocked_in_native_code", 1, TORCHFIX_GRACE_SECONDS="0")
    message = job.wait_for("error")
    assert message.startswith("DataLoader timed out after 1 seconds")
    assert "in blocked_in_native_code" in message and str(job.workers[0]) in message
    job.finish()


@fix("stall_report")
@pytest.mark.parametrize(
    "own, limit", [(1, "the loader's `timeout=`"), (0, "TORCHFIX_TIMEOUT_SECONDS")]
)
def test_a_timeout_advises_the_limit_that_has_caused_it(launch, own, limit):
    job = launch(
        wait_on, "blocked", own, TORCHFIX_TIMEOUT_SECONDS="0.02m", TORCHFIX_GRACE_SECONDS="0"
    )
    message = job.wait_for("error")
    assert message.startswith(f"DataLoader timed out after {own or 1.2} seconds")
    assert message.endswith(f"just this slow, raise {limit}.") and "STALL" not in message


@fix("stall_report")
def test_ctrl_c_after_a_long_wait_says_where_the_worker_was(launch):
    job = launch(wait_on, "reads_dead_pipe", **SOON)
    job.until(lambda: "in reads_dead_pipe" in job.stderr, "report")
    job.until(lambda: job.stderr.count("The run goes on") >= 2, "second report")
    job.signal_group(signal.SIGINT)
    job.finish_interrupted()
    report = job.stderr.partition("when interrupted")[2].partition("Traceback")[0]
    assert "in reads_dead_pipe" in report and "TORCHFIX_STALL_SECONDS" not in report


def stuck_sampler():
    yield from ([index] for index in range(6))
    time.sleep(600)


def stuck_pin(tensor, *args):
    time.sleep(600)


def wait_in_main(where):
    if where == "stuck_pin":
        allow_pinning()
        torch.Tensor.pin_memory = stuck_pin
    list(loader(Samples(), batch_sampler=stuck_sampler(), pin_memory=where == "stuck_pin"))


@fix("stall_report")
@pytest.mark.parametrize(
    "where, words", [("stuck_sampler", "stuck in the sampler"), ("stuck_pin", "pin-memory thread")]
)
def test_the_report_names_the_sampler_or_the_pin_thread(launch, where, words):
    job = launch(wait_in_main, where, **SOON)
    job.until(lambda: words in job.stderr and f"in {where}" in job.stderr, "report")


def hang_in_fork():
    with open("own", "w") as own:
        faulthandler.dump_traceback_later(1.5, file=own)
        libc = ctypes.CDLL(None)
        for _ in range(2):  # as a deadlocked BLAS hook; our signal ends the first `pause`
            libc["__register_atfork"](libc.pause, None, None, None)
        iter(loader(Samples()))


@fix("stall_report")
def test_centernet_a_hang_in_fork_is_reported(launch):
    job = launch(hang_in_fork, start_method="fork", **SOON)
    job.until(lambda: "in hang_in_fork" in job.stderr, "report")
    assert "popen_fork" in job.stderr and "TORCHFIX_START_METHOD=spawn" in job.stderr
    job.until(lambda: "Timeout" in (job.folder / "own").read_text(), "dump of the program's own")
    os.kill(job.pid, signal.SIGTERM)
    job.finish([-signal.SIGTERM])


def sleeps_in_native_code(index):
    library = (ctypes.PyDLL if index else ctypes.CDLL)(None)  # with the GIL, and without
    assert library.usleep(1_400_000 if index else 700_000) == 0, "a signal cut the sleep short"


def load_slowly():
    assert indices(loader(Samples(2, sleeps_in_native_code), num_workers=1)) == [0, 1]


@linux("the stack of a worker that holds the GIL")
@fix("stall_report")
def test_asking_for_a_stack_does_not_harm_a_healthy_worker(launch):
    job = launch(load_slowly, TORCHFIX_STALL_SECONDS="0.2")
    job.finish()
    assert "in sleeps_in_native_code" in job.stderr


class Keyboard:
    def readline(self):
        time.sleep(1)
        return "continue\n"


def sampler_with_breakpoint():
    yield from ([index] for index in range(6))
    debugger = pdb.Pdb(stdin=Keyboard(), stdout=sys.stdout)
    debugger.use_rawinput = False
    debugger.set_trace()
    yield [6]


@job(TORCHFIX_STALL_SECONDS="0.5", start_method="fork")
@pytest.mark.parametrize("pause", ["consumer", "debugger", "handler"])
def test_a_pause_is_not_a_stall(pause):
    if pause == "consumer":
        batches = iter(loader(Samples(7)))
        time.sleep(1)
    elif pause == "debugger":
        batches = loader(Samples(), batch_sampler=sampler_with_breakpoint())
    else:
        signal.signal(signal.SIGALRM, lambda *_: (time.sleep(1.5), allow()))
        batches = iter(loader(Samples(7, gated()), timeout=1))
        until(lambda: said("busy") == 2)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    assert indices(batches) == list(range(7))


def load_with_timeout():
    assert indices(loader(Samples(4, gated()), timeout=2)) == [0, 1, 2, 3]


def test_a_stopped_job_is_not_a_stall(launch):
    job = launch(load_with_timeout, TORCHFIX_STALL_SECONDS="2", start_method="fork")
    job.wait_for("busy", 2)
    job.signal_group(signal.SIGSTOP)
    time.sleep(2.5)
    job.signal_group(signal.SIGCONT)
    time.sleep(0.2)
    job.allow()
    job.finish()
    assert job.stderr == ""


@pytest.mark.skipif(not hasattr(os, "register_at_fork"), reason="needs Python 3.7")
@job(start_method="fork", **SOON)  # and so nothing on stderr
def test_a_fork_hook_that_runs_bytecode_gets_no_signal():
    def computes():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            sum(each for each in range(9))

    os.register_at_fork(before=computes)
    logging.getLogger("torchfix").setLevel(logging.ERROR)  # for the supervisor's own report
    assert results(lambda _: sys.getprofile()) == [None] and sys.getprofile() is None
