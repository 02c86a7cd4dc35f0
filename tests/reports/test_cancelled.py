"""A job that handles SIGTERM in a hang leaves its report. Nothing delays an unhandled SIGTERM."""

import asyncio
import os
import signal
import threading
import time

import pytest
from support import (
    LOGGED,
    allow,
    allow_pinning,
    events,
    fix,
    gated,
    gil_stacks,
    indices,
    job,
    many_threads,
    parity,
    posix,
    said,
    start_many_threads,
    until,
    when,
)

import torchfix
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

SOON = {"TORCHFIX_STALL_SECONDS": "0.5"}  # A wait counts as long from there on.
REPORT = "at SIGTERM.\n"


def handler(signum, frame):
    with open("err") as err:
        say("handled", REPORT in err.read())
    os._exit(7)


def hang(is_handled=False, work="blocked"):
    if is_handled:
        signal.signal(signal.SIGTERM, handler)
    list(loader(Samples(work=getattr(parts, work), first=1), num_workers=1))


def long_wait(job):
    job.wait_for("busy")  # A worker that is not forked has had reports of its start.
    job.until(lambda: job.stderr.count(" It is loading ") >= 2, "second stall report")


@posix("a SIGTERM that can be handled")
@fix("stall_report")
def test_after_five_seconds_with_no_setting_and_not_before(launch):
    late, early = launch(hang, True, **LOGGED), launch(hang, True)
    late.wait_for("busy")
    early.wait_for("busy")
    early.signal_group(signal.SIGTERM)
    time.sleep(6)  # The time is what is tested.
    late.signal_group(signal.SIGTERM)
    for each in (early, late):
        each.finish([7])
    assert early.stderr == "" and late.stderr.count(REPORT) == 1 and "in blocked\n" in late.stderr
    assert [event["event"] for event in events(late.folder)] == ["sigterm"]


@fix("stall_report")
@pytest.mark.parametrize(
    "work, to",
    [("blocked", "main"), pytest.param("blocked_in_native_code", "group", marks=gil_stacks)],
)
def test_the_report_comes_before_the_programs_handler(launch, work, to):
    job = launch(hang, True, work, start_method="fork", **SOON)
    long_wait(job)
    (os.kill if to == "main" else os.killpg)(job.pid, signal.SIGTERM)
    job.finish([7])
    assert job.stderr.count(REPORT) == 1 and f"in {work}\n" in job.stderr.partition(REPORT)[2]
    assert job.said("handled") == ["True"]


def hang_while_a_thread_keeps_the_gil():
    after_a_long_wait(parts.block_with_the_gil, lambda: say("stuck"))
    hang()


def test_an_unhandled_sigterm_ends_a_long_wait_although_no_python_can_run(launch):
    job = launch(hang_while_a_thread_keeps_the_gil, start_method="fork", **SOON)
    job.wait_for("stuck")
    os.kill(job.pid, signal.SIGTERM)
    job.finish([-signal.SIGTERM])
    assert REPORT not in job.stderr


@posix("a SIGTERM that can be handled")
def test_sigterm_to_one_worker_still_ends_it(launch):
    job = launch(hang, **SOON)
    long_wait(job)
    os.kill(int(job.wait_for("busy")), signal.SIGTERM)
    job.finish([1], tracebacks=1)
    assert "is killed by signal: Terminated" in job.stderr


def hang_in_a_thread():
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=hang, daemon=True).start()
    threading.Event().wait()


@posix("a SIGTERM that can be handled")
@fix("stall_report")
def test_a_wait_in_another_thread_is_reported_if_the_program_handles_sigterm(launch):
    job = launch(hang_in_a_thread, **SOON)
    long_wait(job)
    job.signal_group(signal.SIGTERM)
    job.until(lambda: "in blocked\n" in job.stderr.partition(REPORT)[2], "report")


def after_a_long_wait(action, *args):
    def has_waited():
        with open("err") as err:
            return err.read().count("The run goes on") >= 2

    when(has_waited, action, *args)


def signal_in_a_long_wait(signum):
    def act():
        time.sleep(1)
        os.kill(os.getpid(), signum)
        time.sleep(0.5)
        allow()

    when(lambda: said("busy"), act)
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The reports are not what is compared.
    say(indices(loader(Samples(1, gated()), num_workers=1)))
    os.dup2(stderr, 2)


@parity(start_method="fork", **SOON)
@pytest.mark.parametrize("use", ["ignored", "asyncio", "set by another handler"])
def test_the_programs_use_of_sigterm_is_as_on_stock(use):
    def set_handler(*_):
        say(signal.signal(signal.SIGTERM, print) == signal.SIG_DFL)

    if use == "ignored":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal_in_a_long_wait(signal.SIGTERM)
    elif use == "asyncio":
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGTERM, say, "handled")
        signal_in_a_long_wait(signal.SIGTERM)
        loop.run_until_complete(asyncio.sleep(0.05))
        loop.close()
    else:
        signal.signal(signal.SIGUSR1, set_handler)
        signal_in_a_long_wait(signal.SIGUSR1)
    say(signal.getsignal(signal.SIGTERM))


@job(TORCHFIX_TIMEOUT_SECONDS=" 1S ", TORCHFIX_GRACE_SECONDS="600", start_method="fork", **LOGGED)
@pytest.mark.parametrize("pin", [False, True])
def test_the_setting_gives_torchs_time_out_and_the_iterator_can_go_on(pin):
    allow_pinning()
    source = loader(Samples(2, gated(), first=1), pin_memory=pin)
    batches = iter(source)
    next(batches)
    with pytest.raises(RuntimeError, match="^DataLoader timed out after 1 seconds\n") as caught:
        next(batches)
    assert "TORCHFIX_TIMEOUT_SECONDS" in str(caught.value) and "in _gated" in str(caught.value)
    assert [(e["event"], e["message"]) for e in events()] == [("timeout", str(caught.value))]
    allow()
    assert indices(batches) == [1] and source.timeout == 0


def slow(index):
    time.sleep(0.5)


@job(TORCHFIX_TIMEOUT_SECONDS="0.1")
def test_the_setting_spares_a_loader_with_its_own_time_out_or_no_workers():
    for options in ({"timeout": 60}, {"num_workers": 0}):
        assert indices(loader(Samples(1, slow), **options)) == [0]


def among_many_threads(index):
    start_many_threads()
    parts.blocked(index)


@fix("stall_report")
@job(start_method="fork")
@many_threads
def test_the_loading_thread_is_found_among_over_a_hundred():
    batches = iter(loader(Samples(1, among_many_threads), timeout=0.1, num_workers=1))
    until(lambda: said("busy"))
    with pytest.raises(RuntimeError, match="(?s)in among_many_threads\n.*in blocked\n"):
        next(batches)
    torchfix.release()
