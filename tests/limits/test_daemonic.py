"""Workers start in a daemonic process, a dataset starts processes, and none is left an orphan."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import LONG, PICKLING, PROMPT, allow, first, fix, indices, job, parity, posix, results

from torchfix._base import system
from torchfix._doctor import parts
from torchfix._doctor.harness import KILL, is_running
from torchfix._doctor.parts import Samples, loader, say

METHODS = ["fork", PICKLING] if os.name == "posix" else [PICKLING]
may_have_children = pytest.mark.skipif(not system.KILLS_WITH_PARENT, reason="needs F_SETSIG")


class Key(bytes):
    """As that of billiard, which runs Celery's processes."""

    def __reduce__(self):
        raise TypeError("only billiard can pickle this")


def task():
    process = multiprocessing.current_process()
    process._config["authkey"] = Key(process.authkey)
    batches = indices(loader(Samples(2), num_workers=1))
    with pytest.raises(AssertionError, match="daemonic"):  # The rule holds for all else.
        multiprocessing.Process(target=int).start()
    return batches, process.daemon


@fix("worker")
@job(LONG)
@pytest.mark.parametrize("method", METHODS)
def test_a_loader_in_a_pools_process(method):
    multiprocessing.set_start_method(method, force=True)
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(task) == ([0, 1], True)


def load_for_ever():
    list(loader(Samples(work=parts.blocked_in_native_code), num_workers=1))


def terminate_a_pool():
    with multiprocessing.Pool(1) as pool:
        pool.apply_async(load_for_ever)
        parts.wait_for()
    parts.wait_for("end")


@may_have_children
@fix("worker")
def test_its_workers_go_when_the_pool_is_terminated(launch):
    job = launch(terminate_a_pool)
    job.wait_for("busy", limit=LONG)
    job.allow()
    job.workers_gone(PROMPT)
    job.allow("end")
    job.finish()


KEPT = []


def with_processes(index):
    with multiprocessing.Pool(1) as pool:
        KEPT.append(ProcessPoolExecutor(1))  # Nothing shuts this one down.
        return pool.apply(abs, [-1]) + KEPT[0].submit(abs, -2).result()


@may_have_children
@fix("worker")
@job(LONG)
def test_a_dataset_has_a_pool_and_an_executor():
    assert results(with_processes) == [3]


def with_a_loader(index):
    return indices(loader(Samples(2), num_workers=1))


@fix("worker")
@job(LONG)
def test_a_dataset_has_a_loader():
    assert results(with_a_loader) == [[0, 1]]


def child():
    parts.blocked_in_native_code(0)


class Starting(Samples):
    def __getitem__(self, index):
        for _ in range(2):  # The second must not keep the first alive.
            multiprocessing.get_context(self.method).Process(target=child, daemon=False).start()
        parts.wait_for()


def start_children(method):
    dataset = Starting(1)
    dataset.method = method
    list(loader(dataset, num_workers=1, collate_fn=first))


@may_have_children
@fix("worker")
@pytest.mark.parametrize(
    "method, victim",
    [
        pytest.param("fork", "main", marks=posix("fork")),
        pytest.param("fork", "worker", marks=posix("fork")),
        pytest.param("spawn", "main", marks=pytest.mark.once),
        pytest.param("forkserver", "main", marks=[pytest.mark.once, posix("a fork server")]),
    ],
)
def test_a_datasets_processes_die_with_their_worker(launch, method, victim):
    job = launch(start_children, method)
    job.wait_for("busy", 2, LONG)
    os.kill(job.pid if victim == "main" else job.workers[0], KILL)
    children = list(map(int, job.said("busy")))
    job.until(lambda: not any(map(is_running, children)), "end of the children", PROMPT)
    job.until(lambda: not job.processes(), "end of the job")


def is_daemonic(index):
    return multiprocessing.current_process().daemon


@parity(LONG)
def test_a_worker_still_says_that_it_is_daemonic():
    say(results(is_daemonic))


def outlive():
    parts.wait_for()
    say("outlived")


def detach(index):
    multiprocessing.current_process().daemon = False
    process = multiprocessing.Process(target=outlive)
    process.start()
    multiprocessing.process._children.discard(process)
    return index


@posix("fork")
@parity(start_method="fork")
def test_the_child_of_a_dataset_that_has_lifted_the_rule_itself_may_outlive_its_worker():
    say(results(detach))
    allow()
