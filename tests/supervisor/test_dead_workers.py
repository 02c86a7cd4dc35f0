"""Promise 8: a dead worker is one clear error, which explains itself."""

import ctypes
import mmap
import os
import re
import signal

import pytest
from support import (
    KILLED,
    fix,
    indices,
    job,
    linux,
    native,
    persistent,
    posix,
    print_no_events,
    said,
    small_shm,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._base import processes
from torchfix._doctor import experiments, parts
from torchfix._doctor.harness import KILL
from torchfix._doctor.parts import Samples, loader, say


@fix("dead_worker")
def test_a_dead_worker_is_one_error_from_next(launch):
    experiments.dead_worker(launch(experiments.lose_a_worker))


def segfaults(index):
    ctypes.string_at(0)


def is_killed(index):
    os.kill(os.getpid(), KILL)


def exits_quietly(index):
    os._exit(0)


def fills_shared_memory(index):
    with open("/dev/shm/batch", "w+b") as file:
        file.truncate(8 << 20)
        mmap.mmap(file.fileno(), 0)[:] = bytes(8 << 20)


def die_at_sample_7(work):
    try:
        list(loader(Samples(work=globals()[work], first=7), batch_size=4, num_workers=1))
    except RuntimeError as error:
        say("error", str(error).replace("\n", " | "))


@fix("stall_report")
@pytest.mark.parametrize(
    "work, words",
    [
        pytest.param(
            "segfaults",
            ["killed by signal: Segmentation fault", "in segfaults", "string_at(0)"],
            marks=posix("SIGSEGV"),
        ),
        pytest.param("is_killed", [KILLED, "out-of-memory count"], marks=posix("SIGKILL")),
        ("exits_quietly", ["exited unexpectedly with exit code 0"]),
    ],
)
def test_the_error_names_the_sample_and_the_cause(launch, work, words):
    job = launch(die_at_sample_7, work)
    message = job.wait_for("error")
    for text in (f"(pid(s) {job.workers[0]}) exited unexpectedly", "loading sample 7", *words):
        assert text in message
    job.finish()


def die_of_a_full_mount():
    small_shm(1)
    die_at_sample_7("fills_shared_memory")


@linux("/dev/shm")
@fix("stall_report")
def test_full_shared_memory_is_named(launch, can_mount):
    message = launch(die_of_a_full_mount).wait_for("error")
    assert "Bus error" in message and "Likely cause: out of shared memory" in message
    assert "/dev/shm is 100% full" in message and "Batches do not need it" in message


def see_count_rise():
    counts = iter([3, 4])
    processes.oom_kills = lambda: next(counts)  # the count alone: the SIGKILL is real
    die_at_sample_7("is_killed")


@linux("/proc")
def test_a_rise_of_the_out_of_memory_count_is_named(launch):
    message = launch(see_count_rise).wait_for("error")
    assert "Likely cause: out of memory" in message and "rose from 3 to 4" in message


class Notes(Samples):
    """Each worker's first sample takes 100 MB: by reading the dataset's objects, or anew."""

    def __init__(self, is_read):
        self.notes, self.is_read = [f"{n:0300}" for n in range(300_000)], is_read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index < 2:
            self.kept = sum(map(len, self.notes)) if self.is_read else b"x" * 10**8
            say("grown")
        if index == 2:
            until(lambda: said("grown") == 2)
            processes.send(os.getpid(), KILL)
        return index


@native("a count of private memory")
@linux("/proc")
@fix("stall_report")
@job(start_method="fork")
@pytest.mark.parametrize("is_read", [True, False])
def test_an_out_of_memory_error_gives_private_memory_and_tells_copies_from_new(is_read):
    processes.oom_kills = lambda: said("grown")  # the count alone: the memory and SIGKILL are real
    batches = loader(Notes(is_read))
    with pytest.raises(RuntimeError) as caught:
        list(batches)
    megabytes = [int(each) for each in re.findall(r"(\d+) MiB", str(caught.value))]
    assert 90 < min(megabytes) <= max(megabytes) < 160
    assert ("copy-on-read" in str(caught.value)) == is_read == (len(megabytes) == 2)


def forks_a_lingering_child(index):
    parts.warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        parts.wait_for()  # and holds the worker's sentinel open
        os._exit(0)
    is_killed(index)


@posix("fork")
@fix("dead_worker")
@job
@pytest.mark.parametrize("kind", ["sigchld_ignored", "lingering_child"])
def test_a_hidden_death_is_noticed(kind):
    if kind == "sigchld_ignored":
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    work = forks_a_lingering_child if kind == "lingering_child" else is_killed
    with pytest.raises(RuntimeError, match=r"\(pid \d+\).*exited unexpectedly"):
        list(loader(Samples(work=work), num_workers=1))
    open("go", "w").close()


@persistent
@fix("dead_worker")
@job
def test_a_persistent_loader_has_its_next_epoch_after_a_death():
    print_no_events()
    batches = loader(Samples(10), persistent_workers=True)
    first = iter(batches)
    take(first, 2)
    os.kill(workers_of(first)[0].pid, KILL)
    until(lambda: len(torchfix.status()["loaders"][0]["workers"]) == 1)
    with pytest.raises(RuntimeError, match=KILLED):
        next(first)
    assert indices(batches) == list(range(10))
    until(lambda: said("worker") == 3)
