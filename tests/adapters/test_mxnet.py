"""MXNet Gluon's DataLoader, in an environment that need not have torch."""

import gc
import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

import numpy
import pytest
from mxnet.gluon.data import DataLoader, SimpleDataset

import torchfix

fix, job = pytest.mark.fix, pytest.mark.job


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def load(index, work):
    say("worker", os.getpid())
    if index >= 4 and work == "block":
        say("busy")
        time.sleep(600)
    if index == 5 and work == "die":
        time.sleep(0.1)  # so that the batches before this one are on their way
        os.kill(os.getpid(), signal.SIGKILL)
    return numpy.full(64, index, "float32"), index


def loader(size=10000, work="", batch_size=1, workers=2):
    samples = SimpleDataset([(index, work) for index in range(size)]).transform(load)
    return DataLoader(samples, batch_size, num_workers=workers)


def labels(batches):
    return [int(label) for _, batch in batches for label in batch.asnumpy()]


def usage():
    deadline = time.monotonic() + 10
    while multiprocessing.active_children() or threading.active_count() > 1:
        assert time.monotonic() < deadline, "processes or threads are left"
        time.sleep(0.005)
    return sorted(os.listdir("/proc/self/fd"))


@fix("1")
@job
def test_mxnet_13126_break_on_the_first_batch_is_quiet():
    batches = loader(batch_size=32)
    for _ in range(20):
        for data, _ in batches:
            assert data.shape == (32, 64)
            break


@fix("1")
@job(120)
def test_mxnet_13537_a_hundred_loaders_leave_nothing():
    def cycle():
        next(iter(DataLoader(numpy.zeros((999, 2000)), batch_size=8, num_workers=8)))

    gc.disable()
    cycle()
    before = usage()
    for _ in range(100):
        cycle()
    assert usage() == before


@fix("1")
@job
def test_mxnet_13537_a_loader_that_nothing_names_lives_on():
    assert labels(iter(loader(40, batch_size=3))) == list(range(40))
    assert torchfix.status()["frameworks"]["mxnet"]["on"]
    assert "torch" not in sys.modules


def train(work):
    batches = iter(loader(work=work))
    # MXNet 1.4 can crash, also without torchfix, if a Ctrl-C comes while it reads or frees a batch.
    kept = [next(batches) for _ in range(4)]
    say("kept", *labels(kept))
    labels(batches)


@fix("1")
@pytest.mark.parametrize("end", ["ctrl_c", "kill"])
def test_workers_end_with_the_run(launch, end):
    job = launch(train, "block")
    job.wait_for("busy", 2)
    job.wait_for("kept")
    job.signal_group(signal.SIGINT) if end == "ctrl_c" else os.kill(job.pid, signal.SIGKILL)
    job.workers_gone(4)
    job.finish_interrupted() if end == "ctrl_c" else job.finish([-signal.SIGKILL])


def finish_epoch_on_sigterm():
    signal.signal(signal.SIGTERM, lambda *_: say("handler", os.getpid()))
    batches = iter(loader(30))
    seen = labels([next(batches)])
    os.killpg(0, signal.SIGTERM)
    assert seen + labels(batches) == list(range(30))


@fix("1")
def test_a_group_signals_handler_runs_once(launch):
    job = launch(finish_epoch_on_sigterm)
    job.finish()
    assert job.said("handler") == [str(job.pid)]


@fix("1")
@job
@pytest.mark.parametrize("step", [0, 0.07])
def test_a_dead_worker_is_an_error_and_not_a_hang(step):
    with pytest.raises(RuntimeError, match="(?s)is killed by signal: Killed.*sample 5"):
        for _ in loader(work="die"):
            time.sleep(step)  # a slow loop meets the death in a batch that was already sent


@fix("1")
def test_a_stall_is_reported(launch):
    job = launch(train, "block", TORCHFIX_STALL_SECONDS="0.4")
    job.until(lambda: "in load\n" in job.stderr, "report")


@job
def test_a_loader_can_be_made_in_a_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(loader(6)))
    thread.start()
    thread.join()
    assert labels(made[0]) == list(range(6))


def with_lock(samples):
    return threading.Lock()


@fix("1")
@job
def test_a_batch_that_cannot_be_pickled_is_an_error_with_its_cause():
    with pytest.raises((TypeError, RuntimeError), match="pickle.*lock"):
        list(DataLoader(list(range(4)), batch_size=1, batchify_fn=with_lock, num_workers=1))


@fix("1")
@job
def test_batches_need_no_temporary_folder():
    tempfile.tempdir = "no-such-folder"
    assert labels(loader(9)) == list(range(9))


@job
@pytest.mark.parametrize("by", ["loader", "iterator"])
def test_release_ends_one_loaders_workers(by):
    source, other = loader(), loader(4)
    batches, others = iter(source), iter(other)
    kinds = [(each["kind"], len(each["workers"])) for each in torchfix.status()["loaders"]]
    assert kinds == [("mxnet.gluon.data.DataLoader", 2)] * 2
    torchfix.release(source if by == "loader" else batches)
    assert len(multiprocessing.active_children()) == 2 and labels(others) == [0, 1, 2, 3]
    assert [each["batches"] for each in torchfix.status()["totals"]] == [0, 4]


@pytest.mark.skipif("thread_pool" not in inspect.signature(DataLoader).parameters, reason="1.4")
@job
def test_a_thread_pool_is_listed_as_stock():
    assert len(list(DataLoader(SimpleDataset([0]), 1, num_workers=1, thread_pool=True))) == 1
    (entry,) = torchfix.status()["loaders"]
    assert not entry["on"] and "threads" in entry["reason"]
