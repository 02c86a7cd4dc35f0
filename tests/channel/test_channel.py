"""A batch travels with its descriptors: it needs little of its worker, and little of the system."""

import array
import ctypes
import errno
import os
import shutil
import signal
import socket
import tempfile
import time

import pytest
import torch
from support import (
    OPTIONS,
    PROMPT,
    Calls,
    allow,
    allow_pinning,
    descriptors,
    first,
    fix,
    indices,
    job,
    large,
    limit_files,
    linux,
    native,
    posix,
    queue_of,
    results,
    said,
    until,
    when,
    workers_of,
)

from torchfix._base import processes
from torchfix._doctor import parts
from torchfix._doctor.harness import Job
from torchfix._doctor.parts import Samples, loader, say


def of(function, size, **options):
    return iter(loader(Calls(size, function), **{"collate_fn": first, "num_workers": 1, **options}))


def is_reading(batches):
    return batches._torchfix.replacer._inbox._current


def is_writing(worker):
    """Whether a thread of that worker waits for room in a socket."""
    tasks = f"/proc/{worker.pid}/task"
    waits = (processes.read(f"{tasks}/{task}/wchan") for task in os.listdir(tasks))
    return any("sock_alloc_send" in wait for wait in waits)


class Tensors:
    """Large ones travel in segments. Those that the program has shared each take a descriptor."""

    def __init__(self, count, are_shared=False):
        self.count, self.are_shared = count, are_shared

    def __call__(self, index):
        if self.are_shared:
            return [large(index, 2).share_memory_() for _ in range(self.count)]
        return [large(index) for _ in range(self.count)]


def numbers(batches):
    return [{int(tensor[0]) for tensor in batch} for batch in batches]


@linux("/proc")
@fix("1")
@job
def test_a_batch_that_has_come_needs_nothing_more_from_its_worker():
    batches = of(Tensors(8), 9)
    until(lambda: not queue_of(batches).empty())
    worker = workers_of(batches)[0]
    os.kill(worker.pid, signal.SIGSTOP)
    until(lambda: processes.state(worker.pid) == "T")
    assert numbers([next(batches)]) == [{0}]
    os.kill(worker.pid, signal.SIGCONT)


def holds_the_gil_at_once(index):
    if index:
        parts.blocked_in_native_code(index)
    return index


@linux("a write that never waits")
@fix("1")
@job
def test_a_small_batch_is_sent_before_the_next_sample_can_take_the_gil():
    batches = iter(loader(Calls(2, holds_the_gil_at_once), num_workers=1))
    until(lambda: said("busy"))
    assert next(batches).tolist() == [0]
    os.kill(workers_of(batches)[0].pid, signal.SIGKILL)


def big(index):
    say("loaded")
    return bytes([index]) * (8 << 20)


LONG = {"bytes": big, "descriptors": Tensors(300, True)}  # batches that do not fit in the socket


@job
def test_a_worker_loads_while_its_last_batch_waits_for_the_reader():
    batches = of(big, 3)
    until(lambda: said("loaded") == 2)
    assert [(batch[0], batch[-1], len(batch)) for batch in batches] == [
        (index, index, 8 << 20) for index in range(3)
    ]


@fix("1")
@job
@pytest.mark.parametrize("kind", ["long", "swept"])
def test_tmpdir_makes_no_difference(kind):
    list(loader(range(1), collate_fn=len))  # a fork server has its own socket there
    folder = os.path.abspath("x" * (120 if kind == "long" else 1))
    os.mkdir(folder)
    os.environ["TMPDIR"], tempfile.tempdir = folder, None
    if torch.multiprocessing.get_start_method() != "forkserver":
        vars(torch.multiprocessing.current_process())["_config"].pop("tempdir", None)
    batches = iter(
        loader(Calls(9, large), batch_sampler=torch.arange(9).view(9, 1), timeout=Job.patience)
    )
    seen = [next(batches)]
    if kind == "swept":
        shutil.rmtree(folder)
    assert indices([*seen, *batches]) == list(range(9))


class SlowToPickle:
    def __init__(self, index):
        self.index = index

    def __reduce__(self):
        time.sleep(1.5)
        return int, (self.index,)


@fix("1")
@job(start_method="fork")
@pytest.mark.parametrize("pin", [False, True])
def test_a_batch_that_is_loaded_does_not_trip_the_timeout(pin):
    allow_pinning()
    assert results(SlowToPickle, timeout=1, pin_memory=pin) == [0]


@linux("segments")
@fix("shared_memory")
@job
def test_a_message_of_many_large_tensors_needs_few_descriptors():
    batches = of(Tensors(300), 3)
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(50)]  # these fill any gaps
    limit_files(max(spare) + 1 + 16 + 2)
    assert numbers(list(batches)) == [{0}, {1}, {2}]


def stuck_at_second_sample(index):
    if index:
        parts.wait_for()
        parts.blocked_in_native_code(index)
    return torch.zeros(1)


@pytest.mark.once
@fix("1")
@job(start_method="fork")
def test_a_worker_that_holds_the_gil_for_good_still_trips_the_timeout():
    batches = of(stuck_at_second_sample, 2, timeout=0.5)
    until(lambda: not queue_of(batches).empty())
    allow()
    until(lambda: said("busy"))
    next(batches)
    with pytest.raises(RuntimeError, match="(?s)timed out.*blocked_in_native_code"):
        next(batches)
    os.kill(workers_of(batches)[0].pid, signal.SIGKILL)


@native("/proc/PID/wchan")
@linux("/proc")
@fix("1")
@job
@pytest.mark.parametrize("kind", LONG)
def test_a_worker_that_is_killed_in_a_message_is_one_error_and_leaks_nothing(kind):
    limit_files(1024)
    list(loader(Samples(1)))
    before, batches = descriptors(), of(LONG[kind], 9, num_workers=2)
    victim = workers_of(batches)[0]
    until(lambda: is_writing(victim))
    os.kill(victim.pid, signal.SIGSTOP)
    until(lambda: processes.state(victim.pid) == "T")
    when(lambda: is_reading(batches), os.kill, victim.pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"pid {victim.pid}. is killed by signal"):
        next(batches)
    batches = victim = None
    assert descriptors() == before


@native("/proc/PID/wchan")
@linux("/proc")
@job(TORCHFIX_DISABLE="dead_worker", start_method="fork")
def test_half_a_message_does_not_block_or_corrupt_another_workers():
    batches = of(big, 4, num_workers=2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # so that nothing reports the death
    victim = workers_of(batches)[0]
    until(lambda: is_writing(victim))
    os.kill(victim.pid, signal.SIGKILL)
    for index in (1, 3):
        assert queue_of(batches).get(timeout=PROMPT) == (index, bytes([index]) * (8 << 20))
    batches._torchfix.group.request_stop()


@native("/proc/PID/wchan")
@linux("/proc")
@fix("1")
@job
@pytest.mark.parametrize("kind", LONG)
def test_ctrl_c_in_the_middle_of_a_message_loses_nothing(kind):
    limit_files(1024)
    batches = of(LONG[kind], 3)
    worker = workers_of(batches)[0]
    until(lambda: is_writing(worker))
    os.kill(worker.pid, signal.SIGSTOP)
    until(lambda: processes.state(worker.pid) == "T")
    when(lambda: is_reading(batches), os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    os.kill(worker.pid, signal.SIGCONT)
    assert [int(batch[-1] if kind == "bytes" else batch[-1][0]) for batch in batches] == [0, 1, 2]


@linux("/proc")
@job
def test_a_loader_of_8_workers_holds_at_most_40_descriptors():
    list(loader(Samples(1)))
    before = descriptors()
    batches = iter(loader(range(99), num_workers=8, collate_fn=len))
    next(batches)
    assert descriptors() - before <= 40


def views(index):
    return list(torch.full((300, 2), float(index)).share_memory_())


@posix("resource limits")
@job
@pytest.mark.parametrize("storages", [300, 1])
def test_receiving_takes_one_descriptor_for_each_storage_and_two_more(storages):
    batches = of(Tensors(300, True) if storages > 1 else views, 3)
    until(lambda: not queue_of(batches).empty())
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(50)]  # these fill any gaps
    limit_files(max(spare) + 1 + storages + 2)
    assert numbers([next(batches)]) == [{0}]


@linux("/proc")
@job
def test_leaving_a_loop_leaks_no_descriptor_of_its_tasks():
    sampler = torch.utils.data.SubsetRandomSampler(torch.arange(400).share_memory_())
    batches = loader(Samples(), batch_size=8, sampler=sampler)
    next(iter(batches))
    before = descriptors()
    for _ in range(3):
        next(iter(batches))
    assert descriptors() == before


def drop_privileges():
    """Two of root's capabilities exempt it from the limit on descriptors in flight."""
    version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0


def put_in_flight(most):
    """As another program of this user might. Gives the sockets that hold them, and their count."""
    ends, count = socket.socketpair(), 0
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [1] * 50))]
    try:
        while count < most:
            ends[0].sendmsg([b"x"], rights)
            count += 50
    except OSError as error:
        assert error.errno == errno.ETOOMANYREFS
    return ends, count


@native("a limit on descriptors in flight")
@linux("/proc")
@job(start_method="fork")
@pytest.mark.parametrize("limit", [1024, 4096])
def test_an_ordinary_users_loaders_leave_room_for_other_programs_descriptors(limit):
    drop_privileges()
    limit_files(limit)
    loaders = [of(Tensors(*kind), 4) for kind in [(100, True), (30, False), (8, False)] * 6]
    limit_files(1024)  # as the other program has it
    until(lambda: all(queue_of(batches).qsize() == 2 for batches in loaders))
    until(lambda: all(not queue_of(batches).empty() for batches in loaders))
    ends, count = put_in_flight(2000)
    assert 800 <= count < 2000  # the limit applies, and most of it is free
    for end in ends:
        end.close()
    assert all(numbers(batches) == [{0}, {1}, {2}, {3}] for batches in loaders)


@native("a limit on descriptors in flight")
@fix("1")
@job(start_method="fork")
def test_when_others_have_used_up_the_descriptors_in_flight_nothing_is_silently_copied():
    drop_privileges()
    limit_files(1024)
    ends, taken = put_in_flight(2000)
    assert taken < 2000
    batches = of(lambda index: Tensors(2, True)(index) if index == 1 else [large(index, 2)], 3)
    assert numbers([next(batches)]) == [{0}]
    with pytest.raises(OSError, match="Too many references.*ulimit -n"):
        next(batches)
    assert numbers(batches) == [{2}]
    for end in ends:
        end.close()


def many_to_copy(index):
    return [torch.zeros(1) if index == 0 else torch.empty(1 << 20) for _ in range(60)]


@pytest.mark.skipif("multiprocessing_context" not in OPTIONS, reason="needs torch 1.2")
@job(start_method="spawn")
def test_a_spawned_worker_that_is_sending_at_a_break_exits_cleanly():
    batches = of(many_to_copy, 16)
    workers = workers_of(batches)
    next(batches)
    del batches
    assert [worker.exitcode for worker in workers] == [0]
