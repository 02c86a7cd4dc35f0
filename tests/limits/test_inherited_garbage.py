"""Promise 14: a forked worker does not collect the main process's garbage."""

import gc
import os
import threading
import weakref

import pytest
from support import FREEZES, IS_FREE_THREADED, fix, freezes, job, linux, native, posix, results

import torchfix
from torchfix._reports import probes

ENOUGH = 5000000 if IS_FREE_THREADED else 50000  # new objects; that build waits for megabytes


class Buffer:
    """Stands for a GPU tensor in a reference cycle."""

    def __init__(self):
        self.cycle, self.pid = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            os.abort()


def collects_its_own(index):
    own = weakref.ref(Buffer())
    gc.collect()
    return own() is None


@freezes
@fix("inherited_garbage")
@job(start_method="fork")
@pytest.mark.parametrize("when", ["in a sample", "in a fork hook"])
def test_the_main_processs_garbage_is_left_to_it_and_the_workers_own_is_freed(when):
    if when == "in a fork hook":
        os.register_at_fork(after_in_child=gc.collect)
    gc.disable()
    frozen, callbacks, garbage = gc.get_freeze_count, gc.callbacks[:], weakref.ref(Buffer())
    before = frozen()
    assert results(collects_its_own, 2, num_workers=2) == [True, True]
    assert garbage() and not gc.isenabled() and frozen() <= before and gc.callbacks == callbacks
    gc.collect()
    assert garbage() is None


def collects_by_itself(index):
    own = weakref.ref(Buffer())
    # Looking at `own` meanwhile would hold the object just when Python 3.12 and 3.13 collect.
    kept = [[] for _ in range(ENOUGH)]
    return own() is None, len(kept)


@job(start_method="fork")
def test_a_workers_collector_still_starts_by_itself():
    assert results(collects_by_itself) == [(True, ENOUGH)]


@native("a count of private memory")
@linux("/proc")
@job(start_method="fork")
def test_a_worker_does_not_copy_objects_that_it_never_reads():
    heap = [[] for _ in range(1_000_000)]  # over 50 MB
    (private,) = results(lambda _: probes.memory_of(os.getpid()).private)
    assert private < 30 * len(heap)


@freezes
@job(start_method="fork")
def test_a_process_that_another_thread_forks_meanwhile_is_left_alone():
    def fork():
        garbage, pid = weakref.ref(type("Garbage", (), {})), os.fork()
        if not pid:
            gc.collect()
            os._exit(garbage() is not None)
        statuses.append(os.waitpid(pid, 0)[1])

    def in_the_workers_fork():
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=fork)
            thread.start()
            thread.join()

    statuses = []
    gc.disable()
    os.register_at_fork(before=in_the_workers_fork)
    results(int)
    assert statuses == [0]


@posix("fork")
@job
def test_the_status_says_what_this_python_lacks():
    state = torchfix.status()["fixes"]["inherited_garbage"]
    assert state["on"] == FREEZES
    assert state["on"] or ("free-threaded" if IS_FREE_THREADED else "Python 3.7") in state["reason"]
