"""Any start method, any thread, and several loaders at once."""

import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.connection import Connection

import pytest
import torch
from support import (
    HAS_GIL,
    LONG_GRACE,
    PROMPT,
    all_gone,
    ctrl_c,
    fix,
    indices,
    job,
    posix,
    said,
    take,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say


def survive_signals_then_block():
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, lambda *_: say("handler"))
    batches = iter(loader(Samples(work=parts.blocked, first=6), num_workers=1))
    for expected in (0, 1):  # first while the worker starts, then while it serves
        os.killpg(0, signal.SIGTERM)
        os.killpg(0, signal.SIGUSR1)
        ctrl_c()
        assert take(batches, 1) == [expected]
    assert said("handler") == 4
    list(batches)


@posix("SIGUSR1")
@fix("worker")
@pytest.mark.parametrize("method, end", [("spawn", "SIGINT"), ("forkserver", "SIGKILL")])
def test_signals_under_other_start_methods(launch, method, end):
    job = launch(survive_signals_then_block, start_method=method, **LONG_GRACE)
    job.wait_for("busy")
    os.kill(job.pid, getattr(signal, end))
    job.workers_gone(PROMPT)
    job.finish_interrupted() if end == "SIGINT" else job.finish([-signal.SIGKILL])


class SlowToUnpickle(Samples):
    def __setstate__(self, state):
        say("starting")
        time.sleep(600)


def start_slowly(large):
    # With more to send than a pipe holds, `iter()` waits for the new process.
    list(loader([SlowToUnpickle(), bytes(1 << 20 if large else 1)], num_workers=1))


@pytest.mark.once
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("method", [pytest.param("spawn", marks=fix("worker")), "forkserver"])
def test_ctrl_c_while_a_worker_starts(launch, method, large):
    job = launch(start_slowly, large, start_method=method, **LONG_GRACE)
    job.wait_for("starting")
    job.signal_group(signal.SIGINT)
    job.finish_interrupted(PROMPT)


def report_mask():
    say("mask", len(signal.pthread_sigmask(signal.SIG_BLOCK, ())))


@pytest.mark.once
@job(start_method="forkserver")
def test_the_programs_own_fork_server_is_untouched():
    assert indices(loader(Samples(2), num_workers=1)) == [0, 1]
    process = multiprocessing.Process(target=report_mask)
    process.start()
    process.join()
    with open("out") as out:
        assert "mask 0\n" in out.read()


@job
def test_loaders_in_threads_side_by_side_and_nested():
    parts.warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads, as stock
    made, expected = [], list(range(6))
    threads = [
        threading.Thread(target=lambda: made.append(iter(loader(Samples(6))))) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()  # the workers must outlive the thread that forked them
    assert [indices(batches) for batches in zip(*made)] == [[i] * 3 for i in expected]
    for _ in loader(Samples(2)):
        assert indices(loader(Samples(6))) == expected
    inner = ([parts.index_of(batch)] for batch in loader(Samples(6)))
    assert indices(loader(Samples(), batch_sampler=inner)) == expected


@job
def test_a_subclass_that_we_do_not_know_keeps_working():
    module = torch.utils.data.dataloader
    base = getattr(module, "_MultiProcessingDataLoaderIter", None) or module._DataLoaderIter

    class Doubling(base):
        def __init__(self, factor, source):
            self.factor = factor
            super().__init__(source)

        def __next__(self):
            return super().__next__() * self.factor

        def __del__(self):
            say("finalized")
            super().__del__()

    assert indices(Doubling(2, loader(Samples(4)))) == [0, 2, 4, 6]
    assert said("finalized") == 1
    all_gone()


@job
def test_shutting_down_by_hand():
    for name in ("_shutdown_workers", "__del__"):
        batches = iter(loader(Samples()))
        getattr(batches, name)()
        all_gone(PROMPT)
        with pytest.raises((StopIteration, AssertionError, RuntimeError)):
            next(batches)


@pytest.mark.skipif(not hasattr(multiprocessing.Process, "close"), reason="needs Python 3.7")
@job
def test_the_program_may_join_and_close_the_workers():
    batches = iter(loader(Samples()))
    workers = workers_of(batches)
    del batches
    for worker in workers:
        worker.join()
        worker.close()
    assert indices(loader(Samples(2))) == [0, 1]


@posix("fork")
@pytest.mark.skipif(not HAS_GIL, reason="here the thread that has made a pipe also frees it")
@job(start_method="fork")
def test_a_fork_while_another_thread_closes_a_loaders_pipes_closes_nothing_twice():
    def close_and_fork(end):
        number = end.fileno()
        close(end)
        if os.getpid() == main and threading.current_thread() is not threading.main_thread():
            os.dup2(2, number)  # as if another thread had opened something meanwhile
            child = multiprocessing.Process(target=os.fstat, args=[number])
            child.start()
            child.join()
            os.close(number)
            codes.append(child.exitcode)

    parts.warnings.simplefilter("ignore", DeprecationWarning)
    batches, main, codes = iter(loader(Samples(), num_workers=1)), os.getpid(), []
    close, Connection._close = Connection._close, close_and_fork
    del batches
    assert set(codes) == {0}
