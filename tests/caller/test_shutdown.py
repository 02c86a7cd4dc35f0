"""Promises 5, 6, 9 and 11: leaving a loop, orphans, forks and leaks."""

import builtins
import gc
import glob
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

import pytest
import torch
from support import (
    CUT_SHORT,
    LONG,
    LONG_GRACE,
    PROMPT,
    RELEASE,
    Large,
    Stream,
    all_gone,
    allow,
    allow_pinning,
    blocked_with_cleanup,
    descriptors,
    fix,
    gated,
    gone,
    indices,
    iterable,
    job,
    keeps_the_gil,
    linux,
    once_released,
    persistent,
    posix,
    queue_of,
    said,
    segments_of,
    share_by_file,
    share_first,
    share_one_tensor,
    signal_job,
    signal_main,
    take,
    until,
    when,
    workers_of,
)

import torchfix
from torchfix._base import system
from torchfix._doctor import experiments, parts
from torchfix._doctor.parts import Samples, loader, say
from torchfix._supervisor import escalation

KEPT = []


@fix("shutdown")
def test_break_waits_for_the_sample_in_hand(launch):
    experiments.leave(launch(experiments.leave_early))


@fix("worker")
@pytest.mark.skipif(sys.platform == "darwin", reason="needs a kernel that kills them")
def test_workers_die_with_a_killed_parent(launch):
    experiments.orphans(launch(experiments.wait_on_native_code))


class Batched(Samples):
    def __getitems__(self, batch):
        assert type(batch) is list
        return [self[index] for index in batch]


def loads_batches():
    return hasattr(torch.utils.data, "StackDataset")


@fix("shutdown")
@job(**LONG_GRACE)
@pytest.mark.parametrize(
    "kind",
    [
        "map",
        "subset",
        "nested",
        pytest.param("stack", marks=pytest.mark.skipif(not loads_batches(), reason="torch 2.1")),
        pytest.param("stream", marks=iterable),
        pytest.param("batched", marks=pytest.mark.skipif(not loads_batches(), reason="torch 2.1")),
        pytest.param("subset of batched", marks=pytest.mark.skipif(not loads_batches(), reason="")),
    ],
)
def test_a_released_worker_finishes_the_sample_in_hand_and_no_more(kind):
    data, everything = torch.utils.data, range(1000)
    dataset = {"stream": Stream, "batched": Batched}.get(kind.split()[-1], Samples)(1000, gated())
    if kind == "nested":
        dataset = data.Subset(data.Subset(data.ConcatDataset([dataset]), everything), everything)
    if kind == "stack":
        dataset = data.StackDataset(data.Subset(dataset, everything), everything)
    if kind not in ("map", "stream", "batched"):
        dataset = data.Subset(dataset, everything)
    batches = iter(loader(dataset, batch_size=5))
    workers = workers_of(batches)
    until(lambda: said("busy") == 2)
    once_released(batches, allow)
    del batches
    assert gone(workers)
    is_one_call = "batched" in kind or (kind == "stack" and RELEASE >= (2, 2))  # `__getitems__`
    assert said("loaded") == (10 if is_one_call else 2)
    assert said("closed") == (2 if kind == "stream" else 0)
    assert [worker.exitcode for worker in workers] == [0, 0]


def leave_blocked_workers():
    batches = iter(loader(Samples(work=blocked_with_cleanup), batch_size=3))
    until(lambda: said("busy") == 2)
    workers = workers_of(batches)
    del batches
    assert said("cleaned") == 0
    assert os.name == "nt" or [worker.exitcode for worker in workers] == [0, 0]  # as on stock


@fix("shutdown")
def test_after_the_grace_workers_are_terminated_and_one_message_says_so(launch):
    job = launch(leave_blocked_workers, TORCHFIX_GRACE_SECONDS="0.2")
    job.wait_for("busy", 2)
    job.finish(limit=PROMPT)
    headline, first, second, *stack, advice = job.stderr.splitlines()
    assert stack[-2].endswith(", in blocked") and job.stderr.count(", in blocked\n") == 1
    assert headline == CUT_SHORT and "TORCHFIX_GRACE_SECONDS" in advice
    assert first.endswith("sample 0 of batch 0.") and second.endswith("sample 3 of batch 1.")


def runs_decoder(index):
    KEPT.append(subprocess.Popen(["sleep", "600"]))
    parts.blocked_in_native_code(index)


@linux("/proc")
@fix("shutdown")
@job
def test_release_kills_a_stuck_worker_with_its_children():
    batches = iter(loader(Samples(work=runs_decoder)))
    until(lambda: said("busy") == 2)
    torchfix.release(batches)
    all_gone(PROMPT)  # and the harness finds any process that is left


@linux("/proc")
@job(TORCHFIX_GRACE_SECONDS="0", says=CUT_SHORT)
def test_a_stuck_worker_that_overruns_after_break_keeps_its_children():
    def work(index):
        say("child", subprocess.Popen(["sh", "-c", "until [ -e go ]; do sleep 0.01; done; >done"]))
        keeps_the_gil(index)

    multiprocessing.set_start_method("fork", force=True)
    batches = iter(loader(Samples(work=work), num_workers=1))
    until(lambda: said("busy"))
    del batches
    allow()
    until(lambda: os.path.exists("done"))


def leave_and_wait():
    escalation.DEFAULT_GRACE = 0.3
    leave_blocked_workers()


@fix("shutdown")
def test_a_slow_stop_says_once_what_it_awaits_and_ctrl_c_skips_it(launch):
    job = launch(leave_and_wait, **LONG_GRACE)
    job.until(lambda: "Ctrl-C skips" in job.stderr, "message")
    time.sleep(0.3)  # It must not come again.
    headline, first, second, _ = job.stderr.splitlines()
    assert headline.endswith("for its workers to stop, and gives them up to 600 s.")
    assert first.endswith("sample 0 of batch 0.") and second.endswith("sample 3 of batch 1.")
    job.signal_group(signal.SIGINT)
    job.finish_interrupted(PROMPT)


@job(**LONG_GRACE)
def test_a_gentle_first_ctrl_c_does_not_cut_samples_short():
    signal.signal(
        signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    batches = iter(loader(Samples(work=gated())))
    until(lambda: said("busy") == 2)
    signal_job(signal.SIGINT)
    until(lambda: signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    once_released(batches, lambda: (time.sleep(0.3), allow()))
    del batches
    assert said("loaded") == 2


@fix("shutdown")
@job(**LONG_GRACE)
@pytest.mark.parametrize("how", ["del", "method"])
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "SystemExit"])
def test_a_handlers_exception_ends_the_grace_and_is_raised_at_once(how, error):
    signal.signal(system.TERM, lambda *_: sys.exit())
    batches = iter(loader(Samples(work=blocked_with_cleanup)))
    workers = workers_of(batches)
    until(lambda: said("busy") == 2)
    signum = signal.SIGINT if error == "KeyboardInterrupt" else system.TERM
    once_released(batches, signal_main, signum)
    with pytest.raises(getattr(builtins, error)) as caught:
        if how == "method":
            batches._shutdown_workers()
        del batches
        say("went on")
    assert caught.value.__context__ is None
    assert gone(workers) and (said("cleaned"), said("went")) == (2, 0)


def endless_exit_hook(worker_id):
    multiprocessing.util.Finalize(None, parts.blocked, [0], exitpriority=0)


@job(**LONG_GRACE)
def test_a_second_ctrl_c_ends_the_workers_clean_up():
    escalation.TO_CLEAN_UP = 600
    batches = iter(loader(Samples(), worker_init_fn=endless_exit_hook))
    workers, lifecycle = workers_of(batches), batches._torchfix.group.lifecycle
    when(lambda: said("busy") == 2, signal_main, signal.SIGINT)
    when(lambda: lifecycle.is_hurried, signal_main, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        del batches
        time.sleep(PROMPT)
    assert gone(workers)


@fix("shutdown")
@job(TORCHFIX_GRACE_SECONDS="0.1", says=CUT_SHORT)
def test_an_endless_exit_hook_is_killed_after_break():
    batches = iter(loader(Samples(), worker_init_fn=endless_exit_hook))
    take(batches, 2)
    del batches
    with open("err") as err:
        assert err.read().count("in its clean-up or its exit hooks") == 2


@job(**LONG_GRACE)
def test_a_slow_worker_does_not_hold_up_another_loader():
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads, as stock
    escalation.DEFAULT_GRACE = 600  # A slow spawn of the other loader would be reported.
    held = [iter(loader(Samples(work=gated())))]
    until(lambda: said("busy") == 2)
    once_released(held[0], lambda: (say("other", indices(loader(Samples(3)))), allow()))
    held.clear()
    assert said("other") == 1


@job(**LONG_GRACE)
@pytest.mark.parametrize("how", ["break", "del", "exception", "end", "method", "cycle"])
@pytest.mark.parametrize("pin", [False, True])
def test_no_worker_or_thread_is_left_on_the_line_after_a_loop(how, pin):
    allow_pinning()
    batches = loader(Samples(8), pin_memory=pin)
    with suppress(ZeroDivisionError):
        if how in ("break", "exception"):
            for _ in batches:
                assert how == "break" or 1 / 0
                break
        else:
            held = [iter(batches)]
            take(held[0], 2)
            if how == "cycle":
                held[0].itself = held[0]
            {"end": list, "method": lambda it: it._shutdown_workers()}.get(how, id)(held[0])
            if how in ("del", "cycle"):
                held.clear()
            if how == "cycle":
                gc.collect()
    assert (multiprocessing.active_children(), threading.active_count()) == ([], 1)


def exit_with_stuck_workers():
    KEPT.append(iter(loader(Samples(work=parts.blocked))))
    until(lambda: said("busy") == 2)
    multiprocessing.util.Finalize(None, say, ["exiting"], exitpriority=1000)


@fix("1")
def test_ctrl_c_ends_the_wait_at_exit(launch):
    job = launch(exit_with_stuck_workers, **LONG_GRACE)
    job.wait_for("exiting")
    time.sleep(0.2)
    assert job.status is None and len(job.processes()) >= 3
    job.signal_group(signal.SIGINT)
    job.finish(limit=PROMPT)


def exit_in_loop():
    batches = iter(loader(Samples(work=gated())))
    until(lambda: said("busy") == 2)
    multiprocessing.util.Finalize(None, allow, exitpriority=1000)
    KEPT.append(batches)
    sys.exit(3)


@fix("shutdown")
@job
def test_a_child_process_lets_its_workers_finish_at_exit():
    child = multiprocessing.Process(target=exit_in_loop)
    child.start()
    child.join()
    assert (child.exitcode, said("loaded") >= 2) == (3, True)
    assert said("loaded") == said("busy")


@job
def test_exit_with_a_global_iterator_whose_tasks_overflow_a_pipe():
    KEPT.append(iter(loader(range(10**6), batch_size=50000, num_workers=1)))
    assert parts.index_of(next(KEPT[0])) == 0


@job(TORCHFIX_GRACE_SECONDS="0.1", says=CUT_SHORT)
def test_exit_while_a_daemon_thread_is_inside_next():
    threading.Thread(target=list, args=[loader(Samples(work=parts.blocked))], daemon=True).start()
    until(lambda: said("busy") == 2)


@job(600)
def test_mxnet_13126_in_torch_break_at_once_is_quiet():
    for _ in range(10):
        for batch in loader(Samples(), batch_size=32):
            assert len(batch) == 32
            break


def usage():
    all_gone()
    return sorted(os.listdir("/proc/self/fd")), sorted(os.listdir(".")), segments_of(os.getpid())


@linux("/proc")
@fix("shutdown")
@job(says=CUT_SHORT)
@pytest.mark.parametrize("kind", ["plain", "long_tasks", pytest.param("pinned", marks=persistent)])
def test_mxnet_13537_in_torch_many_loaders_leak_nothing(kind):
    def cycle(work=parts.quick):
        options = {"batch_size": 20000 if kind == "long_tasks" else 2}
        if kind == "pinned":
            options.update(pin_memory=True, persistent_workers=True)
        dataset = range(10**5) if kind == "long_tasks" else Large()
        batches = iter(loader(dataset, num_workers=3, **options))
        next(batches)
        os.environ["TORCHFIX_GRACE_SECONDS"] = "0"
        stuck = said("busy") + 1
        batches = iter(loader(Samples(work=keeps_the_gil), num_workers=1))
        until(lambda: said("busy") == stuck)

    allow_pinning()
    gc.disable()
    cycle()
    before = usage()
    for _ in range(3):
        cycle()
    assert usage() == before


@linux("/dev/shm")
@fix("shutdown")
def test_break_leaves_no_file_in_shared_memory(launch, can_share_by_file):
    if not can_share_by_file:
        pytest.skip("this wheel's torch_shm_manager cannot start")
    launch(break_while_sharing_by_file).finish()


def break_while_sharing_by_file():
    torch.multiprocessing.set_sharing_strategy("file_system")
    options = {"worker_init_fn": share_by_file, "collate_fn": share_first}
    batches = iter(loader(Samples(work=gated(), first=5), **options))
    patterns = [f"/dev/shm/torch_{worker.pid}_*" for worker in workers_of(batches)]
    take(batches, 3)
    until(lambda: said("busy") == 2)
    assert any(map(glob.glob, patterns))
    once_released(batches, allow)
    del batches
    all_gone()
    assert not any(map(glob.glob, patterns))


def break_under_spawn():
    share_one_tensor()
    options = {"worker_init_fn": share_by_file, "collate_fn": share_first, "num_workers": 1}
    for _ in range(2):
        KEPT.append(iter(loader(Samples(1), **options)))
        until(lambda: not queue_of(KEPT[0]).empty())
        KEPT.clear()
        say("held", descriptors(), len(glob.glob(f"/dev/shm/torch_{os.getpid()}_*")))


@linux("/proc")
@pytest.mark.once
def test_spawned_workers_that_share_by_file_leave_no_descriptor_or_file(launch, can_share_by_file):
    if not can_share_by_file:
        pytest.skip("this wheel's torch_shm_manager cannot start")
    job = launch(break_under_spawn, start_method="spawn")
    assert job.wait_for("held", 2, LONG) == job.wait_for("held")


def collects_garbage(worker_id):
    gc.collect()  # The worker has not yet frozen what it has inherited.
    say("freed" if KEPT[0]() is None else "kept")


@fix("1")
@job(start_method="fork")
def test_an_iterator_that_a_worker_inherits_is_inert():
    gc.disable()
    cycle = [iter(loader(Samples(20)))]
    cycle.append(cycle)
    KEPT.append(weakref.ref(cycle[0]))
    del cycle
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # the first loader has threads
    assert indices(loader(Samples(2), worker_init_fn=collects_garbage)) == [0, 1]
    assert said("freed") == 2
    assert indices(KEPT[0]()) == list(range(20))


@posix("fork")
@job
def test_an_iterator_that_a_plain_fork_inherits_is_inert():
    parts.warnings.simplefilter("ignore", DeprecationWarning)
    batches = iter(loader(Samples(20)))
    seen = take(batches, 2)
    if os.fork() == 0:
        with pytest.raises(RuntimeError, match="belongs to process"):
            next(batches)
        assert indices(loader(Samples(3))) == [0, 1, 2]
        sys.exit()  # through every exit hook
    assert os.wait()[1] == 0
    assert seen + indices(batches) == list(range(20))


def replaces_what_unwinds_it(index):
    try:
        parts.blocked(index)
    except BaseException as error:
        raise GeneratorExit from error


@job
def test_unwinding_is_quiet_although_the_dataset_replaces_the_exception():
    batches = iter(loader(Samples(work=replaces_what_unwinds_it)))
    until(lambda: said("busy") == 2)
    torchfix.release(batches)
    all_gone(PROMPT)


def blocks_in_a_callback(index):
    try:
        owner = Samples()
        reference = weakref.ref(owner, lambda _: parts.blocked(index))  # noqa: F841
        del owner
        time.sleep(600)
    finally:
        say("cleaned")


@pytest.mark.skipif(not hasattr(sys, "unraisablehook"), reason="needs Python 3.8")
@job
def test_unwinding_that_lands_in_a_callback_is_tried_again():
    batches = iter(loader(Samples(work=blocks_in_a_callback), num_workers=1))
    until(lambda: said("busy"))
    torchfix.release(batches)
    all_gone(PROMPT)
    assert said("cleaned") == 1


def collect_while_polling():
    def collect(frame, event, function):
        if event == "c_call" and function.__name__ in ("waitpid", "WaitForSingleObject"):
            sys.setprofile(None)
            gc.collect()

    # The supervisor then finds the other worker alive, which is stale when it gets this one's lock.
    last = max(multiprocessing.active_children(), key=lambda process: process.name)
    sys.setprofile(collect)
    last.is_alive()


def collect_while_listing_threads():
    with threading._active_limbo_lock:
        gc.collect()


@fix("shutdown")
@job(start_method="fork")
@pytest.mark.parametrize("collect", ["collect_while_polling", "collect_while_listing_threads"])
def test_the_collector_frees_an_iterator_under_a_lock_that_its_stop_needs(collect):
    gc.disable()
    cycle = [iter(loader(Samples()))]
    cycle.append(cycle)
    take(cycle[0], 2)
    iterator = weakref.ref(cycle[0])
    del cycle
    globals()[collect]()
    assert iterator() is None
    all_gone(PROMPT)
