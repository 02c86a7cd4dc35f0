"""Promise 14: a forked worker does not collect the main process's garbage."""

import gc
import os
import sys
import threading
import weakref

import pytest
from support import HAS_GIL, fix, job, posix, results

import torchfix

freezes = pytest.mark.skipif(sys.version_info < (3, 7), reason="needs gc.freeze")
ENOUGH = 50000 if HAS_GIL else 5000000  # new objects; free-threaded Python waits for megabytes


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
def test_the_status_says_what_an_old_python_lacks():
    state = torchfix.status()["fixes"]["inherited_garbage"]
    assert state["on"] == hasattr(gc, "freeze")
    assert state["on"] or "Python 3.7" in state["reason"]
