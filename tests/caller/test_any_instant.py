"""Signals at every line in turn, and at random instants."""

import ctypes
import itertools
import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
from support import (
    KILLED,
    LARGE,
    LONG,
    OPTIONS,
    PROMPT,
    RELEASE,
    Calls,
    Iterable,
    Large,
    Stream,
    all_gone,
    allow_pinning,
    first,
    fix,
    indices,
    job,
    large,
    linux,
    persistent,
    posix,
    print_no_events,
    results,
    signal_job,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._base import processes
from torchfix._doctor import parts
from torchfix._doctor.harness import KILL
from torchfix._doctor.parts import Samples, index_of, loader, say
from torchfix._group import deferral
from torchfix._worker import handlers, main

FOLDERS = tuple(os.path.dirname(module.__file__) for module in (torchfix, torch.utils.data))


def interrupt_at_new_line(action, done, line_step):
    """Run `action`, with a SIGINT at the first line not in `done`. False if none is left."""
    pid, hit = os.getpid(), []

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if hit or os.getpid() != pid or not place[0].startswith(FOLDERS):
            return None
        is_due = event == "line" and not place[1] % line_step
        if is_due and place not in done and "_doctor" not in place[0]:
            done.add(place)
            hit.append(place)
            say("line", *place)
            signal_job(signal.SIGINT)
        return trace

    try:
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(None)
        if hit:
            time.sleep(PROMPT)  # a finalizer cannot raise, so it hands the interrupt on
    except KeyboardInterrupt:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return True
    assert not hit, f"the interrupt at {hit} was swallowed"
    return False


def lines_of(action):
    lines = set()

    def trace(frame, event, argument):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    action()
    sys.settrace(None)
    return lines


def allow_retries():
    os.environ["TORCHFIX_RETRIES"] = "100"
    print_no_events()


def trial(phase, options, done, line_step):
    signal.alarm(60)  # One trial that hangs ends the job, long before the limit for all of them.
    batches, held, seen = loader(Large(7), worker_init_fn=None, **options), [], []

    def step():
        seen.extend(itertools.islice(held[0], 1))  # next(), with no gap after it

    is_unread = phase in ("next", "replace")
    if phase != "iter":
        held.append(iter(batches))
        take(held[0], 0 if is_unread else 7 if phase == "end" else 1)
    if phase == "replace":
        os.kill(workers_of(held[0])[0].pid, KILL)
        until(lambda: held[0]._torchfix.group.lost)
    if phase in ("iter", "reset"):
        held.clear()
        interrupted = interrupt_at_new_line(lambda: held.append(iter(batches)), done, line_step)
        assert indices(held[0] if held else batches) == list(range(7))
    elif phase == "drop":
        interrupted = interrupt_at_new_line(held.clear, done, line_step)
    else:
        interrupted = interrupt_at_new_line(lambda: (step(), step()), done, line_step)
        assert indices([*seen, *held[0]]) == (list(range(7)) if is_unread else [])
    return interrupted


@posix("a signal that comes at once")
@pytest.mark.once
@job(600)
@pytest.mark.parametrize(
    "phase, options",
    [
        pytest.param("iter", {"pin_memory": True}, marks=fix("interrupts")),
        pytest.param("next", {}, marks=fix("interrupts")),
        pytest.param("next", {"pin_memory": True}, marks=fix("interrupts")),
        pytest.param("replace", {}, marks=fix("interrupts")),
        pytest.param("end", {}, marks=fix("1")),
        pytest.param("drop", {"pin_memory": True}, marks=fix("1")),
        pytest.param("reset", {"persistent_workers": True}, marks=[fix("interrupts"), persistent]),
    ],
)
def test_sigint_at_each_line_in_turn(phase, options, line_step):
    allow_pinning()
    list(loader(Samples(1)))
    done = set()
    if phase == "replace":
        allow_retries()
        done = lines_of(
            lambda: list(loader(Large(7), worker_init_fn=None))
        )  # Other phases try those.
    known = len(done)
    while trial(phase, options, done, line_step):
        all_gone(PROMPT)
    assert len(done) > known + 20


@posix("fork")
@job(start_method="fork")
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", pytest.param("SIGTERM", marks=fix("worker"))])
def test_a_handled_signal_to_the_job_at_each_line_of_a_workers_start(name):
    pid, signum, done = os.getpid(), int(getattr(signal, name)), set()
    files = main.__file__, handlers.__file__  # With more, Python 3.6 warns of a full socket.
    killpg = ctypes.CDLL(None).killpg  # A worker takes what `os.killpg` sends for its own.
    signal.signal(signum, lambda *_: None)

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if place[0] not in files:
            return None  # Before Python 3.11, wrapt's import fails if its lines are traced.
        if os.getpid() != pid and place not in done:
            done.add(place)
            killpg(os.getpgrp(), signum)
        return trace

    sys.settrace(trace)  # The worker inherits it.
    lines = results(lambda _: len(done), 2)
    sys.settrace(None)
    assert lines[0] > 50 and len(lines) == 2


@posix("SIGUSR1")
@job
@pytest.mark.parametrize("has_sigurg", [False, True])
def test_a_second_signal_at_each_line_that_holds_back_the_first(has_sigurg):
    done, sent, handled = set(), [], []
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG)[: 2 + has_sigurg]:
        signal.signal(signum, lambda signum, frame: handled.append(signum))

    def send(signum):
        sent.append(signum)
        os.kill(os.getpid(), signum)

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place[0] == deferral.__file__ and place not in done:
            if sent[-1] == signal.SIGUSR1:
                done.add(place)
                send(signal.SIGUSR2)
        return trace

    def sampler():
        for _ in range(100):
            if batches is not None:
                sys.settrace(trace)
                send(signal.SIGUSR1)
                sys.settrace(None)
            yield [0]

    batches = None
    batches = iter(loader(Samples(), batch_sampler=sampler()))
    assert indices(batches) == [0] * 100
    time.sleep(2 * deferral.MAX_DELAY)  # a timer that was left running would now send a SIGINT
    assert sorted(handled) == sorted(sent)
    assert len(done) > 10 and sent[-1] == signal.SIGUSR1


@posix("SIGURG")
@fix("shutdown")
@job
@pytest.mark.parametrize("gap", [1, 3, 9, 27])
def test_two_interrupts_inside_a_finalizer_are_not_swallowed(gap):
    held, lines, sent = [iter(loader(Samples()))], itertools.count(), []

    def trace(frame, event, argument):
        if event == "line" and sent and next(lines) == gap:
            os.kill(os.getpid(), signal.SIGINT)
        return trace

    def first(frame, event, argument):
        if event == "call" and frame.f_code.co_name in ("run", "_shutdown_workers"):
            sent.append(True)
            os.kill(os.getpid(), signal.SIGINT)  # which also removes this profile function

    with suppress(KeyboardInterrupt):  # they may come out as two, or merge as signals do
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(trace)
            sys.setprofile(first)
            held.clear()
            sys.settrace(None)
            time.sleep(PROMPT)
        sys.settrace(None)
        until(lambda: signal.getsignal(signal.SIGURG) == signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    all_gone(PROMPT)


def takes_a_while(index):
    time.sleep(0.01)


def often_dies(index):
    if random.SystemRandom().random() < 0.3:
        os.kill(os.getpid(), KILL)


def storm_job(plan):
    options = {name: plan[name] for name in ("pin_memory", "persistent_workers") if name in OPTIONS}
    if plan["stream"] and RELEASE < (1, 12):
        options.pop("persistent_workers", None)  # their next epoch may begin at any worker
    work = takes_a_while if plan["slow"] else parts.quick
    kind = Stream if plan["stream"] and Iterable is not object else Samples
    if plan["deaths"]:
        allow_retries()
        kind, work = Samples, often_dies
    allow_pinning()
    batches, stop = loader(kind(plan["size"], work), **options), []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(say("handler", os.getpid())))
    list(loader(Samples(1), num_workers=0))  # torch's own lazy imports can drop a Ctrl-C
    state = {"now": (None, [])}

    def train(enough):
        """May be cut anywhere and called again: each change is one store, or one call into C."""
        while True:
            iterator, seen = state["now"]
            if iterator is None:
                if enough():
                    return
                state["now"] = iter(batches), []
                continue
            count = len(seen)
            if count != plan["break_at"]:
                seen.extend(itertools.islice(iterator, 1))
            if len(seen) == count:
                assert list(map(index_of, seen)) == list(range(plan["size"]))[: plan["break_at"]]
                iterator = None
                state["now"] = None, []

    try:
        say("ready")
        train(lambda: stop)
    except KeyboardInterrupt:
        if plan["mode"] != "resume":
            raise
        train(iter([False, True]).__next__)
    except RuntimeError as error:
        assert plan["mode"] == "kill_worker" and KILLED in str(error)
    say("finished")


@pytest.mark.parametrize(
    "mode",
    [
        *(
            pytest.param(mode, marks=posix("signals that are blocked while a worker starts"))
            for mode in ("exit", "double", "resume", "preempt")
        ),
        "kill_worker",
        "kill_main",
    ],
)
def test_storm(launch, request, mode):
    for number in range(request.config.getoption("--storm-trials")):
        rng = random.Random(f"{request.config.getoption('--storm-seed')} {mode} {number}")
        switches = ("pin_memory", "persistent_workers", "slow", "stream")
        plan = {name: rng.random() < 0.5 for name in switches}
        plan.update(mode=mode, size=rng.choice([1, 2, 5, 12]), break_at=rng.choice([None, 1, 3]))
        plan["deaths"] = mode != "kill_worker" and number % 2
        print(plan)
        job = launch(storm_job, plan)
        job.wait_for("ready")
        time.sleep(0.25 * rng.random())
        if mode == "exit":
            job.signal_group(signal.SIGINT)
            job.finish_interrupted()
        elif mode == "double":
            job.signal_group(signal.SIGINT)
            time.sleep(0.02 * rng.random() ** 2)
            processes.send(-job.pid, signal.SIGINT)
            job.until(lambda: not job.processes(), "end of the job", PROMPT)  # noqa: B023
        elif mode == "kill_main":
            os.kill(job.pid, KILL)
            # A fork server sees that its parent has gone only when it has imported torch.
            is_served = request.config.getoption("--start-method") == "forkserver"
            limit = job.patience if is_served and not job.workers else PROMPT
            job.until(lambda: not survivors(job), "end of the workers", limit)  # noqa: B023
        elif mode == "kill_worker":
            job.until(lambda: strike(job), "error")  # noqa: B023
            job.finish()
        else:
            job.signal_group(signal.SIGINT if mode == "resume" else signal.SIGTERM)
            job.wait_for("finished")
            job.finish()
            assert job.said("handler") == ([] if mode == "resume" else [str(job.pid)])


def varied(index):
    """Each way that a batch can travel: in one frame, in a segment, and in a write that waits."""
    time.sleep(0.002 * (index % 4))
    return large(index, [4, LARGE][index % 2]), bytes([0, 0, 1 << 19][index % 3])


def epochs_under_fire(options):
    os.environ["TORCHFIX_RETRIES"] = "100"
    allow_pinning()
    options = {name: value for name, value in options.items() if name in OPTIONS}
    batches = loader(Calls(24, varied), num_workers=3, collate_fn=first, **options)
    say("ready")
    while not os.path.exists("go"):
        seen = [(tensor.min().item(), tensor.max().item()) for tensor, _ in batches]
        assert seen == [(index, index) for index in range(24)]
        say("epoch")
    say("finished")


@linux("/proc")
@fix("dead_worker")
@pytest.mark.parametrize("is_persistent", [False, pytest.param(True, marks=persistent)])
@pytest.mark.parametrize("pin", [False, True])
def test_storm_of_kills(launch, request, pin, is_persistent):
    """With retries, each epoch has each batch once, in order."""
    option = request.config.getoption
    rng, killed = random.Random(f"{option('--storm-seed')} {pin} {is_persistent}"), set()
    job = launch(epochs_under_fire, {"pin_memory": pin, "persistent_workers": is_persistent})
    job.wait_for("ready")
    # A worker that is not forked needs seconds to import torch, and has to get through at times.
    longest = 0.1 if option("--start-method") == "fork" else 6
    while len(killed) < option("--storm-kills") / 4 and job.status is None:
        time.sleep(longest * rng.random() ** 2)
        pids = [pid for pid in job.processes() if is_worker(job, pid) and pid not in killed]
        for pid in rng.sample(pids, min(len(pids), rng.choice([1, 1, 1, 2]))):
            processes.send(pid, KILL)
            killed.add(pid)
    job.allow()
    job.wait_for("finished", limit=LONG)
    job.finish()
    replaced = job.stderr.count("Its replacement has pid")
    print(f"{len(killed)} kills, {replaced} replacements, {len(job.said('epoch'))} epochs")
    assert 0 < replaced == len(job.stderr.splitlines()) <= len(killed)


def is_worker(job, pid):
    """Also one that has not yet run far enough to say so."""
    command = processes.read(f"/proc/{pid}/cmdline")
    is_child = processes.stat(pid)[1:2] == [str(job.pid)]
    return pid != job.pid and "_tracker" not in command and is_child != ("forkserver" in command)


def survivors(job):
    """A kill inside CreateProcess leaves the new process suspended, before any code of ours can
    know of it. Once it is resumed, it finds no parent and exits."""
    pids = job.processes()
    for pid in pids if os.name == "nt" else ():
        handle = ctypes.windll.kernel32.OpenProcess(0x800, False, pid)  # PROCESS_SUSPEND_RESUME
        ctypes.windll.ntdll.NtResumeProcess(handle)
        ctypes.windll.kernel32.CloseHandle(handle)
    return pids


def strike(job):
    """A worker that was already released does not count, so go on until one has."""
    for pid in {*job.workers[-1:]} & {*job.processes()}:
        processes.send(pid, KILL)
    return job.said("finished") or job.status is not None
