"""What a program finds on the line after a loop, on stock torch and with torchfix."""

import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import pytest
import torch
from support import (
    ITERATOR,
    MODULE,
    RELEASE,
    Calls,
    Iterable,
    allow,
    ctrl_c,
    fcntl,
    gated,
    indices,
    iterable,
    parity,
    persistent,
    posix,
    said,
    signal_job,
    take,
    until,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

KEPT = []


def holds_lock(index):
    """As h5py does, when a dataset opens its file in each worker."""
    if not KEPT:
        KEPT.append(open("store", "rb"))
        fcntl.flock(KEPT[0], fcntl.LOCK_SH)
    time.sleep(0.01)


@posix("fcntl")
@parity
@pytest.mark.parametrize("how", ["end", "break", "exception", "method"])
def test_the_datasets_file_can_be_locked_on_the_next_line(how):
    open("store", "w").close()
    for _ in range(3):
        batches = loader(Samples(6, holds_lock))
        if how == "method":
            batches = iter(batches)
            next(batches)
            batches._shutdown_workers()
        else:
            with suppress(ZeroDivisionError):
                for _ in batches:
                    if how != "end":
                        assert how == "break" or 1 / 0
                        break
        with open("store", "ab") as store:
            fcntl.flock(store, fcntl.LOCK_EX | fcntl.LOCK_NB)
        say("locked")


def flush(seconds, worker_id):
    time.sleep(seconds)
    open(f"flushed-{worker_id}", "w").close()


def with_exit_hook(seconds, worker_id):
    multiprocessing.util.Finalize(None, flush, (seconds, worker_id), exitpriority=0)
    parts.announce(worker_id)


@parity
@pytest.mark.parametrize("how", ["end", "break", "ctrl_c"])
def test_exit_hooks_finish(how):
    with suppress(KeyboardInterrupt):
        for _ in loader(Samples(4), worker_init_fn=functools.partial(with_exit_hook, 0.6)):
            if how == "ctrl_c":
                until(lambda: said("worker") == 2)
                time.sleep(0.2)  # stock's workers must be waiting, and not sending
                signal_job(signal.SIGINT)
                time.sleep(600)
            if how == "break":
                break
    say("found", sorted(name for name in os.listdir(".") if name.startswith("flushed")))


def with_ever_slower_exit_hooks(worker_id):
    # Stock torch waits 5 s for each worker in turn, and 1.7 then terminates that one.
    with_exit_hook(3.5 * (worker_id + 1), worker_id)


@pytest.mark.once
@parity
def test_exit_hooks_that_outlast_the_grace_finish_at_the_epochs_end():
    say(indices(loader(Samples(4), worker_init_fn=with_ever_slower_exit_hooks)))


def takes_a_moment(index):
    time.sleep(0.02)


@parity(start_method="fork")
def test_a_wrapper_of_the_worker_loop_goes_on_after_break():  # litdata writes its index there
    owner = MODULE._utils.worker if RELEASE >= (1, 1) else MODULE
    original = owner._worker_loop

    def wrapper(*args):
        original(*args)
        say("wrapped up")

    list(loader(Samples(1)))
    owner._worker_loop = wrapper
    for _ in loader(Samples(work=takes_a_moment), batch_size=10):
        time.sleep(0.05)
        break
    say("left")


class Journal:
    """Like a `ZipFile`, it completes its file only when it is finalized."""

    def __init__(self):
        self.file, self.cycle = os.open("journal", os.O_CREAT | os.O_WRONLY), self

    def __del__(self, write=os.write):
        write(self.file, b"complete")


def keeps_a_journal(index):
    _journal = Journal()
    gc.collect()  # It is now too old for any collection but the one at exit.
    parts.blocked(index)


@pytest.mark.once
@parity(start_method="spawn")
def test_a_spawned_workers_objects_are_finalized_after_ctrl_c():
    batches = iter(loader(Samples(work=keeps_a_journal), num_workers=1))
    until(lambda: said("busy"))
    try:
        signal_job(signal.SIGINT)
        time.sleep(600)
    except KeyboardInterrupt:
        del batches
    with open("journal") as journal:
        assert journal.read() == "complete"
    say("finalized")


@parity
def test_the_iterators_state_after_its_shutdown():
    batches = iter(loader(Samples(20)))
    take(batches, 2)
    batches._shutdown_workers()
    batches._shutdown_workers()
    state = {name.lstrip("_"): value for name, value in vars(batches).items()}
    done = state.get("workers_done_event") or state["done_event"]
    say(state["shutdown"], state.get("workers_status"), done.is_set(), done.wait(0))
    say([(worker.is_alive(), worker.exitcode, worker.name) for worker in state["workers"]])
    say(type(batches) is ITERATOR, type(done), type(state["data_queue"]))


@parity
def test_a_handler_that_the_program_has_replaced_is_freed():
    class Trainer:
        def save(self, signum, frame):
            pass

        def __del__(self):
            say("freed")

    signal.signal(signal.SIGTERM, Trainer().save)
    list(loader(Samples(2), num_workers=1))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    say("replaced")


class Loud(ITERATOR):
    def _shutdown_workers(self, write=os.write):
        write(1, b"shutting down\n")


@parity
@pytest.mark.parametrize("held", ["iterator", "subclass", pytest.param("loader", marks=persistent)])
@pytest.mark.parametrize("handled", [False, True])
def test_what_a_module_holds_at_exit(held, handled):
    if handled:
        signal.signal(signal.SIGTERM, lambda *_: None)
    batches = loader(range(8), **({"persistent_workers": True} if held == "loader" else {}))
    KEPT.append({"iterator": iter, "subclass": Loud}.get(held, lambda same: same)(batches))
    say(take(iter(KEPT[0]), 8))


def cb(run):
    run()


def __del__(run):
    run()


@parity(start_method="fork")
@pytest.mark.parametrize("name", ["cb", "__del__"])
def test_ctrl_c_runs_finally_whatever_the_functions_around_the_loader_are_named(name):
    # A second worker could still be starting at the Ctrl-C, and on stock would print a traceback.
    batches = loader(Samples(1, lambda _: cb(waits_to_clean_up)), num_workers=1)
    globals()[name](lambda: KEPT.append(iter(batches)))
    until(lambda: said("busy"))
    ctrl_c()
    KEPT.clear()
    say(said("cleaned"))


def waits_to_clean_up():
    try:
        say("busy")
        parts.wait_for_signal()
    finally:
        say("cleaned")


def writes_cache(seconds, index):
    try:
        with open(f"cache-{index}", "w") as cache:
            say("busy")
            time.sleep(seconds)
            cache.write("whole")
    except BaseException:  # as a bare `except:` that takes any error for a corrupt file
        os.remove(f"cache-{index}")


@pytest.mark.once
@parity(start_method="fork")
def test_after_break_a_slow_sample_has_5_s_for_each_busy_worker():
    batches = iter(loader(Samples(2, lambda index: writes_cache(4 + 2 * index, index))))
    until(lambda: said("busy") == 2)
    del batches
    say("left")


def starts_an_upload(index):
    KEPT.append(subprocess.Popen(["sh", "-c", "sleep 1; echo done >upload"]))
    writes_cache(600, index)


@parity(start_method="fork")
def test_a_terminated_worker_gets_no_exception_and_keeps_its_children():
    batches = iter(loader(Samples(1, starts_an_upload), num_workers=1))
    until(lambda: said("busy"))
    (worker,) = workers_of(batches)
    worker.terminate()
    worker.join()
    say(worker.exitcode)


def downloads(index):
    open(f"download-{index}", "w").close()
    if index == 2:
        gated()(index)
    return f"download-{index}"


def decodes(paths):
    for path in paths:
        os.remove(path)


class Downloads(Iterable):
    def __iter__(self):
        return map(downloads, range(8))


@parity
@pytest.mark.parametrize("kind", ["map", "subset", pytest.param("stream", marks=iterable)])
def test_after_break_the_loaded_samples_reach_collate_fn(kind):
    dataset = Downloads() if kind == "stream" else Calls(8, downloads)
    dataset = torch.utils.data.Subset(dataset, range(8)) if kind == "subset" else dataset
    batches = iter(loader(dataset, num_workers=1, batch_size=8, drop_last=True, collate_fn=decodes))
    until(lambda: said("busy"))
    threading.Timer(0.3, allow).start()  # Stock has no event for the start of its shutdown.
    del batches
    say("left", [name for name in os.listdir(".") if name.startswith("download")])
