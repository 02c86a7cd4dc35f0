"""Each name in TORCHFIX_DISABLE turns off its own fix and no other, in any combination."""

import gc
import itertools
import multiprocessing.queues
import os
import random
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
from support import (
    FREEZES,
    all_gone,
    allow,
    allow_pinning,
    gated,
    indices,
    job,
    posix,
    results,
    said,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._base.settings import FIXES
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader

EVERY = [[*names] for size in range(len(FIXES)) for names in itertools.combinations(FIXES, size)]
SOME = [names for names in EVERY if len(names) in (0, 1, len(FIXES) - 1)]
# Only the first six have a part in stopping.
LIFECYCLE = [names for names in EVERY if set(names) <= set(FIXES[:6])]
SOME += random.Random(0).sample([names for names in EVERY if names not in SOME], 4)


def interrupts():
    """While the sampler runs, a relay stands in for the program's handler."""
    seen = []
    sampler = ([seen.append(signal.getsignal(signal.SIGINT)) or 0] for _ in range(3))
    list(loader(Samples(), batch_sampler=sampler, num_workers=1))
    return seen[-1] is not signal.default_int_handler


def shutdown():
    """A worker stops after one sample of its batch."""
    batches = iter(loader(Samples(work=gated("finish")), batch_size=3, num_workers=1))
    until(lambda: said("busy"))
    timer = threading.Timer(0.2, allow, ["finish"])
    timer.start()
    del batches
    timer.join()
    return said("loaded") == 1


def pin_loop():
    """The pin thread reads through code of ours, and not from the iterator's own queue."""
    batches = iter(loader(Samples(4), pin_memory=True, num_workers=1))
    queue = getattr(batches, "_worker_result_queue", None) or batches.worker_result_queue
    thread = getattr(batches, "_pin_memory_thread", None) or batches.pin_memory_thread
    assert take(batches, 3) == [0, 1, 2]
    frames = traceback.walk_stack(sys._current_frames()[thread.ident])
    reads_queue = any(frame.f_locals.get("in_queue") is queue for frame, _ in frames)
    assert indices(batches) == [3]
    return not reads_queue


def worker():
    """A worker leaves the program's handler to the main process."""
    signal.signal(signal.SIGUSR1, lambda *_: parts.say("handler"))
    batches = iter(loader(Samples(8), num_workers=1))
    take(batches, 1)
    os.killpg(0, signal.SIGUSR1)
    assert indices(batches) == list(range(1, 8))
    return said("handler") == 1


def stall_report():
    """A time-out says where the worker is."""
    batches = iter(loader(Samples(work=gated()), timeout=0.05, num_workers=1))
    with pytest.raises(RuntimeError, match="timed out") as caught:
        next(batches)
    allow()
    return "has not delivered batch" in str(caught.value)


def dead_worker():
    """A death is not raised into the training step."""
    batches = iter(loader(range(100)))
    take(batches, 2)
    victim = workers_of(batches)[0].pid
    time.sleep(0.1)  # until it holds no lock that torch's own shutdown needs
    try:
        os.kill(victim, signal.SIGKILL)
        time.sleep(0.3)
    except RuntimeError as error:
        assert "is killed by signal" in str(error)
        return False
    finally:
        torchfix.release()
    return True


def shared_memory():
    """A collate function gets its shared memory through code of ours."""
    return results(lambda index: hasattr(torch.storage._StorageBase._new_shared, "__wrapped__"))[0]


def inherited_garbage():
    """A worker's collector does not see the main process's objects."""
    if not FREEZES:
        return "inherited_garbage" not in os.environ["TORCHFIX_DISABLE"]
    mark = [[]]
    return results(lambda index: not any(each is mark for each in gc.get_objects()))[0]


def file_positions():
    """A worker's read does not move the main process's position."""
    with open(__file__, "rb", 0) as file:
        results(lambda index: file.read(1), num_workers=2)
        return file.tell() == 0


def spawning():
    """An error in pickling names its object."""
    parts.warnings.simplefilter("ignore")  # From 2.10, torch warns as well.
    os.environ["TORCHFIX_START_METHOD"] = "spawn"
    error = pytest.raises(TypeError, iter, loader([threading.Lock(), 1])).value
    del os.environ["TORCHFIX_START_METHOD"]
    return "dataset[0]" in str(error)


def has_stock_shutdown(off):
    """Without either of these fixes, a pinning loader is ended by torch's own shutdown."""
    return "shutdown" in off or "pin_loop" in off


def turn_off(off):
    os.environ["TORCHFIX_DISABLE"] = ",".join(off)
    # Torch's shutdown can close the result queue before its feeder thread has written, and older
    # Pythons then print a BrokenPipeError.
    ignores = property(lambda _: has_stock_shutdown(off), lambda *_: None)
    multiprocessing.queues.Queue._ignore_epipe = ignores


def nothing_is_left(off):
    # After torch's shutdown, that feeder can wait for ever for a lock that an exited worker holds.
    all_gone(but="QueueFeederThread" if has_stock_shutdown(off) else None)


@job(start_method="fork")
@pytest.mark.parametrize("off", SOME, ids=",".join)
def test_each_fix_has_its_effect_unless_it_is_named(off):
    turn_off(off)
    allow_pinning()
    effects = (shared_memory, inherited_garbage, file_positions, spawning)
    effects += (interrupts, shutdown, pin_loop, worker, stall_report, dead_worker)
    assert {effect.__name__ for effect in effects if not effect()} == set(off)
    nothing_is_left(off)


@pytest.mark.once
@job(120, start_method="fork")
def test_every_combination_loads_and_leaves():
    allow_pinning()
    # Those that can leave a feeder thread behind come last.
    for off, pin in itertools.product(sorted(LIFECYCLE, key=has_stock_shutdown), (False, True)):
        turn_off(off)
        assert indices(loader(Samples(3), pin_memory=pin)) == [0, 1, 2]
        assert next(iter(loader(range(9), pin_memory=pin, collate_fn=len))) == 1
        nothing_is_left(off)


@job(start_method="fork", TORCHFIX_DISABLE="pin_loop", CUDA_VISIBLE_DEVICES="")
def test_without_pin_loop_a_loader_that_cannot_pin_keeps_its_other_fixes():
    parts.warnings.simplefilter("ignore")
    batches = iter(loader(Samples(4), pin_memory=True))
    assert batches._torchfix.group.config.fixes.shutdown


def idle_without_the_worker_fix():
    batches = iter(loader(range(2), num_workers=1, collate_fn=len))
    next(batches)
    parts.blocked(0)


@posix("SIGUSR1")
@pytest.mark.once
def test_without_the_worker_fix_a_spawned_worker_still_notices_its_parents_death(launch):
    job = launch(idle_without_the_worker_fix, start_method="spawn", TORCHFIX_DISABLE="worker")
    job.wait_for("busy")
    os.kill(job.pid, signal.SIGKILL)
    job.workers_gone()
