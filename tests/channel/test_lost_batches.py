"""Promise 13: a batch arrives, or `next()` raises why."""

import gc
import os
import signal
import sys
import threading
from functools import partial
from multiprocessing import util

import pytest
import torch
from support import (
    KILLED,
    Calls,
    allow,
    allow_pinning,
    first,
    fix,
    gone,
    indices,
    job,
    large,
    linux,
    persistent,
    posix,
    queue_of,
    resource,
    share_by_file,
    share_one_tensor,
    until,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.harness import KILL
from torchfix._doctor.parts import Samples, loader


class TwoArguments(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


class FailsToPickle:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        raise self.error


class FailsToRebuild:
    def __reduce__(self):
        return open, ("no-such-picture",), {"tensor": large(0)}


def raises_a_local_class():
    class Truncated(ValueError):
        pass

    raise Truncated("the header is cut short")


FAULTS = {
    "pickle": (
        lambda: FailsToPickle(OSError("cut short")),
        OSError,
        "(?s)worker process 1.*cut short",
    ),
    "lock": (lambda: [large(0), threading.Lock()], TypeError, "pickle.*lock"),
    "arguments": (
        lambda: FailsToPickle(TwoArguments("a", "b")),
        RuntimeError,
        "TwoArguments: a: b",
    ),
    "stop": (lambda: FailsToPickle(StopIteration()), RuntimeError, "Caught StopIteration"),
    "exception": (raises_a_local_class, ValueError, "(?s)in raises_a_local_class.*header is cut"),
    "rebuild": (FailsToRebuild, FileNotFoundError, "no-such-picture"),
}


def fourth_is(fault, index):
    if index == 2:
        parts.wait_for()  # so that the fault comes first, and has to wait for its turn
    if index == 5:
        allow()
    return FAULTS[fault][0]() if index == 3 else index


@fix("1")
@job
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_batch_that_cannot_make_the_trip_is_an_error_in_its_turn(fault, pin):
    allow_pinning()
    dataset = Calls(8, partial(fourth_is, fault))
    batches = iter(loader(dataset, collate_fn=first, pin_memory=pin))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(Exception, match=FAULTS[fault][2]) as caught:
        next(batches)
    error = caught.value
    if pin and fault == "rebuild":  # stock's type and words
        assert type(error) is RuntimeError and "Pin memory thread exited unexpectedly" in str(error)
        error = error.__cause__
    assert type(error) is FAULTS[fault][1]
    assert list(batches) == [4, 5, 6, 7]


@job
def test_an_error_that_waits_for_its_turn_does_not_keep_the_workers():
    gc.disable()
    batches = iter(loader(Calls(8, partial(fourth_is, "rebuild")), collate_fn=first))
    workers = workers_of(batches)
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    del batches
    assert gone(workers)


@persistent
@fix("1")
@job
def test_an_error_that_was_never_reached_is_not_the_next_epochs():
    options = {"collate_fn": first, "persistent_workers": True, "num_workers": 1}
    order = [0, 3]
    batches = loader(Calls(8, partial(fourth_is, "lock")), sampler=order, **options)
    assert next(iter(batches)) == 0
    order[1] = 1
    assert list(batches) == [0, 1]


@fix("1")
@job
@pytest.mark.parametrize("fault", ["lock", "rebuild"])
def test_indices_that_cannot_make_the_trip_are_an_error_in_their_turn(fault):
    make, kind, text = FAULTS[fault]
    batches = iter(loader(range(9), batch_sampler=[[0], [1], [make()], [3]], collate_fn=first))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(kind, match=text):
        next(batches)
    assert list(batches) == [3]


@fix("1")
@job
def test_a_message_that_has_no_turn_ends_the_iterator_with_its_cause():
    batches = iter(loader(Samples(work=parts.blocked, first=10**6)))
    (getattr(batches, "_index_queues", None) or batches.index_queues)[0].put(threading.Lock())
    with pytest.raises(RuntimeError, match="(?s)worker 0 was lost.*pickle.*lock"):
        list(batches)


def tensors(index):
    return [torch.zeros(1).share_memory_() for _ in range(100 if index == 0 else 1)]


@linux("/proc")
@fix("1")
@job
def test_no_room_for_a_batchs_descriptors_is_named_and_costs_only_that_batch():
    batches = iter(loader(Calls(3, tensors), collate_fn=first, num_workers=1))
    until(lambda: not queue_of(batches).empty())
    before = os.listdir("/proc/self/fd")
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(before) + 8,) * 2)
    with pytest.raises(RuntimeError, match="Too many open files.*ulimit -n"):
        next(batches)
    assert os.listdir("/proc/self/fd") == before
    assert len(list(batches)) == 2


def broken_pin_loop(source, *args):
    raise ValueError("the driver has gone")


@pytest.mark.skipif(not hasattr(torch.utils.data, "_utils"), reason="needs torch 1.1")
@fix("1")
@job
def test_the_death_of_the_pin_thread_gives_its_cause():
    allow_pinning()
    sys.stderr = open(os.devnull, "w")  # the thread's traceback, as on stock
    torch.utils.data._utils.pin_memory._pin_memory_loop = broken_pin_loop
    with pytest.raises(RuntimeError, match="thread exited unexpectedly.*the driver has gone"):
        list(loader(Samples(4), pin_memory=True))


class Fatal:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def kill_self():
    os.kill(os.getpid(), KILL)


SPAWNING = ["spawn", pytest.param("forkserver", marks=posix("a fork server"))]
NAMES = [f"clip-{number}.wav" for number in range(50000)]  # more than a pipe holds


@fix("1")
@job
@pytest.mark.parametrize("method", SPAWNING)
@pytest.mark.parametrize("how", ["exit", "kill"])
def test_a_worker_that_dies_reading_a_large_dataset_is_an_error(method, how):
    os.environ["TORCHFIX_START_METHOD"] = method
    fatal = Fatal(os._exit, (3,)) if how == "exit" else Fatal(kill_self, ())
    with pytest.raises(RuntimeError, match="(?s)exited unexpectedly.*was unpickling") as caught:
        list(loader([fatal, *NAMES]))
    assert "__main__" not in str(caught.value)
    if (method, sys.version_info[1]) != ("forkserver", 6):  # that server cannot tell how
        assert ("exit code 3" if how == "exit" else KILLED) in str(caught.value)
    assert list(loader([7], collate_fn=first, num_workers=1)) == [7]


UNGUARDED = """
import torchfix
from torch.utils.data import DataLoader
list(DataLoader([str(number) for number in range({})], num_workers=1))
"""


@pytest.mark.once
@fix("1")
@pytest.mark.parametrize("size", [5, 50000])
@pytest.mark.parametrize("method", SPAWNING)
def test_a_script_with_no_main_guard_is_told_so(execute, tmp_path, method, size):
    script = tmp_path / "train.py"
    script.write_text(UNGUARDED.format(size))
    job = execute(sys.executable, script, TORCHFIX_START_METHOD=method)
    job.until(lambda: job.status is not None, "exit")
    error = job.stderr.rpartition("RuntimeError: DataLoader worker")[2]
    assert job.status == 1 and "exited unexpectedly" in error
    assert "start the loader inside it" in error and 'if __name__ == "__main__"' in error
    assert "bootstrapping phase" in job.stderr  # the worker has had time to print its own error


def signal_every_millisecond(worker_id=None):
    torch.multiprocessing.set_sharing_strategy("file_system")
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    util.Finalize(None, signal.alarm, (0,), exitpriority=0)


def shared(index):
    return large(index, 1).share_memory_()


def share_by_file_amid_signals(who):
    share_one_tensor()
    start = share_by_file if who == "main" else signal_every_millisecond
    batches = iter(loader(Calls(1000, shared), worker_init_fn=start, collate_fn=first))
    if who == "main":
        signal_every_millisecond()
    assert indices(batches) == list(range(1000))


@posix("a timer that sends signals")
@pytest.mark.parametrize("who", ["main", "worker"])
def test_a_signal_costs_no_batch_under_file_system_sharing(launch, who, can_share_by_file):
    """torch 1.0 does not wait again for torch_shm_manager after a signal."""
    if not can_share_by_file:
        pytest.skip("this wheel's torch_shm_manager cannot start")
    launch(share_by_file_amid_signals, who).finish()
