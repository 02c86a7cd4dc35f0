"""Promises 1 to 3: Ctrl-C ends a run cleanly, or costs nothing if it is caught."""

import faulthandler
import gc
import os
import signal
import sys
import time

import pytest
from support import (
    CUT_SHORT,
    LONG_GRACE,
    PROMPT,
    all_gone,
    allow,
    blocked_with_cleanup,
    ctrl_c,
    fix,
    gated,
    indices,
    job,
    linux,
    once_released,
    persistent,
    posix,
    said,
    signal_job,
    signal_main,
    take,
    until,
    when,
    workers_of,
)

import torchfix
from torchfix._base import processes
from torchfix._doctor import experiments, parts
from torchfix._doctor.parts import Samples, loader, say


@fix("shutdown")
def test_ctrl_c_ends_workers_in_native_code(launch):
    experiments.ctrl_c(launch(experiments.wait_on_native_code))


@fix("worker")
def test_caught_ctrl_c_loses_no_batch(launch):
    experiments.resume(launch(experiments.catch_and_go_on))


def ignore_sigint(worker_id):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parts.announce(worker_id)


def wait_with_sig_ign():
    for _ in loader(Samples(work=blocked_with_cleanup), worker_init_fn=ignore_sigint):
        pass


@fix("shutdown")
def test_cortex_47_ctrl_c_with_the_sig_ign_workaround(launch):
    job = launch(wait_with_sig_ign, **LONG_GRACE)
    job.wait_for("busy", 2)
    job.signal_group(signal.SIGINT)
    job.workers_gone(PROMPT)
    job.finish_interrupted()
    assert len(job.said("cleaned")) == 2
    assert "queue" not in job.stderr  # no frames of torch's or multiprocessing's


def sleep_in_step(how):
    batches = iter(loader(Samples(work=blocked_with_cleanup)))
    try:
        parts.wait_for("never")
    except KeyboardInterrupt:
        if how == "uncaught":
            raise
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # as Lightning does
    del batches
    sys.exit(1)


@posix("a SIGINT for one process")
@pytest.mark.parametrize(
    "how", [pytest.param("uncaught", marks=fix("1")), pytest.param("caught", marks=fix("shutdown"))]
)
def test_ctrl_c_in_the_training_step_skips_the_grace(launch, how):
    job = launch(sleep_in_step, how, **LONG_GRACE)
    job.wait_for("busy", 2)
    if how == "caught":
        job.signal_group(signal.SIGINT)
        job.finish([1], limit=PROMPT)
    else:
        os.kill(job.pid, signal.SIGINT)  # which the workers never see
        job.finish_interrupted(PROMPT)
    assert len(job.said("cleaned")) == 2


@linux("/proc")
@fix("shutdown")
@job(**LONG_GRACE)
def test_the_grace_is_skipped_although_the_workers_report_the_ctrl_c_late():
    batches = iter(loader(Samples(work=parts.blocked), num_workers=1))
    until(lambda: said("busy"))
    pid = workers_of(batches)[0].pid
    os.kill(pid, signal.SIGSTOP)
    until(lambda: processes.state(pid) == "T")
    ctrl_c()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    once_released(batches, os.kill, pid, signal.SIGCONT)
    del batches
    all_gone(PROMPT)


def sampler_that_blocks():
    yield from ([index] for index in range(6))
    say("ready")
    parts.wait_for_signal()


@fix("interrupts")
@job(**LONG_GRACE)
def test_ctrl_c_in_a_blocked_sampler_is_raised_and_the_iterator_says_so():
    batches = iter(loader(Samples(), batch_sampler=sampler_that_blocks()))
    when(lambda: said("ready"), signal_job, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(RuntimeError, match="cannot go on"):  # and does not end the epoch early
        list(batches)
    all_gone(PROMPT)


def sampler_that_interrupts():
    for index in range(12):
        if index == 7:
            signal_job(signal.SIGINT)
        yield [index]


@fix("interrupts")
@job
def test_ctrl_c_inside_the_sampler_loses_no_batch():
    batches, seen = iter(loader(Samples(), batch_sampler=sampler_that_interrupts())), []
    with pytest.raises(KeyboardInterrupt):
        for batch in batches:
            seen.append(batch)
    assert indices([*seen, *batches]) == list(range(12))


def fails(index):
    raise ValueError("bad sample")


@fix("1")
@pytest.mark.parametrize(
    "kind",
    [
        # A spawned worker's start can count as a long wait, which a Ctrl-C would report.
        pytest.param("interrupt", marks=job(**LONG_GRACE, TORCHFIX_STALL_SECONDS="0")),
        pytest.param(  # A spawned worker would still be starting at the time-out.
            "timeout", marks=job(start_method="fork", TORCHFIX_GRACE_SECONDS="0.1", says=CUT_SHORT)
        ),
        pytest.param("dataset", marks=job),
    ],
)
def test_a_kept_traceback_keeps_no_worker(kind):
    gc.disable()
    work = fails if kind == "dataset" else parts.blocked
    if kind == "interrupt":
        when(lambda: said("busy") == 2, signal_main, signal.SIGINT)
    with pytest.raises((KeyboardInterrupt, RuntimeError, ValueError)) as kept:
        for _ in loader(Samples(work=work), timeout=0.2 * (kind == "timeout")):
            pass
    all_gone(PROMPT)
    assert kept.tb is not None


@fix("1")
@job(**LONG_GRACE)
def test_release_ends_the_workers_of_a_held_iterator():
    batches = iter(loader(Samples(work=blocked_with_cleanup)))
    until(lambda: said("busy") == 2)
    ctrl_c()
    assert all(worker.is_alive() for worker in workers_of(batches))
    torchfix.release()
    assert not any(worker.is_alive() for worker in workers_of(batches))
    assert said("cleaned") == 2
    with pytest.raises(RuntimeError, match=r"torchfix\.release"):
        next(batches)


@persistent
@fix("worker")
@job
def test_a_persistent_loader_outlives_ctrl_c_and_release():
    batches = loader(Samples(10), persistent_workers=True)
    take(iter(batches), 3)
    ctrl_c()
    assert indices(batches) == list(range(10))
    assert said("worker") == 2
    torchfix.release()
    assert indices(batches) == indices(batches) == list(range(10))
    assert said("worker") == 4


@posix("SIGALRM")
@persistent
@fix("worker")
@job
@pytest.mark.parametrize("then", ["iter", "next"])
def test_ctrl_c_inside_a_persistent_reset_leaves_no_stale_acknowledgement(then):
    batches = loader(Samples(10, gated()), persistent_workers=True)
    held = iter(batches)
    until(lambda: said("busy") == 2)
    signal.signal(signal.SIGALRM, lambda *_: signal_job(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        iter(batches)
    allow()
    assert indices(batches if then == "iter" else held) == list(range(10))


@fix("worker")
@job(**LONG_GRACE)
def test_the_next_batch_ends_the_interruption_and_brings_back_the_grace():
    batches = iter(loader(Samples(work=gated(), first=2)))
    take(batches, 1)
    until(lambda: said("busy") == 2)
    ctrl_c()
    time.sleep(0.1)  # for the workers' reports, which must come before the batch to mean anything
    take(batches, 1)
    once_released(batches, lambda: (time.sleep(0.1), allow()))
    del batches
    assert said("loaded") == 2


@job(**LONG_GRACE)
@pytest.mark.parametrize("begun", ["before", "after"])
def test_a_loader_that_runs_inside_the_except_block_has_its_grace(begun):
    held = [iter(loader(Samples(work=gated(), first=2)))] if begun == "before" else []
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        held = held or [iter(loader(Samples(work=gated(), first=2)))]
        take(held[0], begun == "before")
        until(lambda: said("busy") == 2)
        once_released(held[0], lambda: (time.sleep(0.1), allow()))
        held.clear()
    assert said("loaded") == 2


@posix("faulthandler.register")
@job
def test_the_programs_signal_set_up_is_untouched():
    with open("dump", "w") as dump:
        faulthandler.register(signal.SIGINT, dump, chain=True)  # a native handler before Python's
        signal.signal(signal.SIGTERM, print)
        list(loader(Samples(1)))  # torch installs its handler for SIGCHLD
        before = [signal.getsignal(signum) for signum in range(1, 32)]
        for _ in loader(Samples(4)):
            assert [signal.getsignal(signum) for signum in range(1, 32)] == before
        ctrl_c()
    assert os.path.getsize("dump")
