"""Promise 4: a signal to the process group is the main process's business."""

import asyncio
import os
import signal
import sys
import threading
import time

import pytest
from support import (
    GROUP,
    PROMPT,
    allow,
    fix,
    gated,
    indices,
    job,
    linux,
    posix,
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
        RuntimeError, match=f"(?s)since {system.TERM.name}.*owes batch 0.*in (_gated|blocked)"
    ):
        next(batches)


@fix("worker")
@job(TORCHFIX_GRACE_SECONDS="0.2")
@pytest.mark.parametrize("pin", [False, True])
def test_after_a_handled_sigterm_a_long_wait_raises_and_the_iterator_goes_on(pin):
    parts.allow_pinning()
    signal.signal(system.TERM, lambda *_: None)
    batches = iter(loader(Samples(8, gated()), pin_memory=pin))
    preempt(batches)
    allow()
    assert indices(batches) == list(range(8))


@fix("worker")
@job(TORCHFIX_GRACE_SECONDS="0.2")  # and so no message about the end of the grace
def test_after_that_error_leaving_the_loop_skips_the_grace():
    signal.signal(system.TERM, lambda *_: None)
    preempt(iter(loader(Samples(work=parts.blocked))))


def reads_for_ever(worker_id):
    say("busy")
    os.read(os.pipe()[0], 1)  # restarted after a signal, so no handler in Python runs


@linux("/proc")
@job(TORCHFIX_GRACE_SECONDS="0.2")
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
