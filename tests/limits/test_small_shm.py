"""Promise 14: batches do not depend on /dev/shm."""

import ctypes
import errno
import os
import platform
import shutil
import struct
import sys
import time

import numpy
import pytest
import torch
from support import (
    RELEASE,
    Calls,
    allow_pinning,
    fcntl,
    file_of,
    first,
    fix,
    job,
    linux,
    results,
    small_shm,
)

import torchfix
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader

pytestmark = [linux("the fix shared_memory"), pytest.mark.usefixtures("can_mount")]
MB = 1 << 18  # floats


def scan(index):
    return torch.full((9 * MB,), float(index))


def array(index):
    return numpy.full(9 * MB, index, "float32")


class Own(Samples):
    def __init__(self, tensors):
        self.tensors, self.size = tensors, len(tensors)

    def __getitem__(self, index):
        return self.tensors[index]


def rows():
    return torch.arange(4.0).view(4, 1).repeat(1, 9 * MB)


class Marked(torch.Tensor):
    pass


def marked(samples):
    return [sample.as_subclass(Marked) for sample in samples]


WAYS = {
    "default": lambda: loader(Calls(4, scan), batch_size=2),
    "numpy": lambda: loader(Calls(4, array), batch_size=2),
    "list": lambda: loader(Calls(4, scan), batch_size=2, collate_fn=list),
    "stack": lambda: loader(Calls(4, scan), batch_size=2, collate_fn=torch.stack),
    "own": lambda: loader(Own([scan(index) for index in range(4)]), batch_size=2, collate_fn=list),
    "rows": lambda: loader(Own(rows()), batch_size=2, collate_fn=list),
    "columns": lambda: loader(Own(rows().t().contiguous().t()), batch_size=2, collate_fn=list),
    "pinned": lambda: loader(Calls(4, scan), batch_size=2, pin_memory=True),
}
if RELEASE >= (1, 2):
    WAYS["unbatched"] = lambda: [loader(Own(rows()), batch_size=None)]
if RELEASE >= (1, 7):
    WAYS["subclass"] = lambda: loader(Calls(4, scan), batch_size=2, collate_fn=marked)


def check(batches):
    samples = [sample for batch in batches for sample in batch]
    assert [(len(s), float(s.min()), float(s.max())) for s in samples] == [
        (9 * MB, index, index) for index in range(4)
    ]


@fix("shared_memory")
@job
@pytest.mark.parametrize("way", WAYS)
def test_batches_that_are_larger_than_the_mount(way):
    small_shm()
    allow_pinning()
    parts.warnings.filterwarnings("ignore", "The dataset's tensors")  # unless workers are forked
    check(WAYS[way]())


@fix("shared_memory")
@job(start_method="fork")
def test_they_arrive_under_the_file_system_strategy_too(can_share_by_file):
    small_shm()
    torch.multiprocessing.set_sharing_strategy("file_system")
    for way in ("default", "list", "rows") if can_share_by_file else ("default",):
        check(WAYS[way]())


def collates_and_tells(samples):
    batch = torch.utils.data.dataloader.default_collate(samples)
    return batch, file_of(batch)


@fix("shared_memory")
@job
def test_the_program_gets_the_very_memory_that_the_batch_was_stacked_into():
    small_shm()
    for batch, file in loader(Calls(4, scan), batch_size=2, collate_fn=collates_and_tells):
        assert file_of(batch) == file and "memfd" in file[-1]


@fix("shared_memory")
@job(start_method="fork")
def test_a_small_view_does_not_take_its_whole_storage_along():
    small_shm()
    parts.warnings.simplefilter("ignore")
    table = torch.arange(20.0 * MB).view(-1, 4)
    views = results(lambda index: [table[index], table[:3, index], table[:0]], 2)
    assert [[view.tolist() for view in each] for each in views] == [
        [[0, 1, 2, 3], [0, 4, 8], []],
        [[4, 5, 6, 7], [1, 5, 9], []],
    ]
    assert {view.storage().size() for each in views for view in each} == {4, 3, 0}


@fix("shared_memory")
@job(start_method="fork")
def test_views_of_one_storage_still_share_it():
    small_shm()
    tokens = torch.zeros(20 * MB)
    ((inputs, targets, head),) = results(lambda index: (tokens[:-1], tokens[1:], tokens[:2]))
    inputs[1] = 7
    assert (float(targets[0]), head.tolist()) == (7, [0, 7])


@fix("shared_memory")
@job(start_method="fork")
def test_a_storage_that_is_sent_again_has_its_new_values():
    small_shm()
    buffer = torch.zeros(20 * MB)

    def refill(index):
        if index:
            parts.wait_for()
        buffer.numpy()[:] = index + 1
        return buffer

    batches = iter(loader(Calls(2, refill), collate_fn=first, num_workers=1))
    assert float(next(batches)[-1]) == 1
    open("go", "w").close()
    assert float(next(batches)[-1]) == 2


def medium(index):
    return torch.full((5 * MB,), float(index))


@fix("shared_memory")
@job(start_method="fork")
def test_workers_that_each_see_room_do_not_overfill_the_mount_together():
    small_shm()
    # Each worker's first batch is taken for a table, and goes to the mount if it fits.
    kept = list(loader(Calls(24, medium), collate_fn=first, num_workers=8))
    assert [float(each[-1]) for each in kept] == list(range(24))


@job(start_method="fork")
def test_a_table_that_fits_is_shared_once_although_another_process_has_its_turn():
    small_shm(64)
    table, folder = medium(1), os.open("/dev/shm", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)

    def ends_the_turn(seconds, sleep=time.sleep):
        fcntl.flock(folder, fcntl.LOCK_UN)
        sleep(seconds)

    kept = results(
        lambda _: table, 3, worker_init_fn=lambda _: setattr(time, "sleep", ends_the_turn)
    )
    assert len({each.data_ptr() for each in kept}) == 1


@fix("shared_memory")
@job(start_method="fork")
def test_kept_batches_leave_room_for_the_next_loader():
    small_shm(9)
    kept = list(loader(Calls(300, lambda index: torch.zeros(MB // 4))))
    assert len(kept) == 300 and shutil.disk_usage("/dev/shm").free > 4 << 20
    assert len(list(loader(Samples(3)))) == 3


def with_file(samples):
    return samples, file_of(samples[0])


@pytest.mark.once
@fix("shared_memory")
@job
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_dataset_that_is_larger_than_the_mount_reaches_its_workers_as_one_copy(method):
    small_shm()
    os.environ["TORCHFIX_START_METHOD"] = method
    with pytest.warns(RuntimeWarning, match="do not fit in /dev/shm.*get copies") as said:
        batches = list(loader(Own(rows()), batch_size=2, collate_fn=with_file))
    check(batch for batch, _ in batches)
    assert batches[0][1] == batches[1][1] and len(said) == 1


@fix("shared_memory")
@job(start_method="fork")
def test_indices_that_are_views_of_a_large_tensor():
    small_shm()
    order = torch.arange(12 * MB).view(-1, 2)
    batches = loader(range(9), batch_sampler=[order[1], order[0]], collate_fn=list)
    assert list(batches) == [[2, 3], [0, 1]]


def forbid_memfd_create():
    """With a seccomp filter, as a sandbox does."""
    number = {"x86_64": 319, "aarch64": 279}[platform.machine()]
    load, jump_if_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(answer, 0, 0, refuse | errno.EPERM), (answer, 0, 0, allow)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # no new privileges
    assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


@job(start_method="fork")
def test_where_the_call_is_forbidden_the_status_and_the_error_say_what_they_did_before():
    small_shm()
    assert torchfix.status()["fixes"]["shared_memory"] == {"on": True, "reason": None}
    forbid_memfd_create()
    state = torchfix.status()["fixes"]["shared_memory"]
    assert (
        not state["on"] and "memfd_create fails here (Operation not permitted)" in state["reason"]
    )
    assert len(list(loader(Calls(2, lambda index: torch.zeros(MB))))) == 2
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # torch's own bus error text
    # torch 2.10 names a stale errno as the cause.
    causes = "No space left|out of shared memory|unable to allocate shared memory"
    with pytest.raises(RuntimeError, match=causes) as caught:
        check(WAYS["default"]())
    assert "Batches do not need" not in str(caught.value)


@job
def test_no_file_of_ours_ever_has_a_name_that_a_kill_could_leave_behind():
    small_shm()
    libc, on_create = ctypes.CDLL(None), 0x100
    watch = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(watch, b"/dev/shm", on_create) > 0
    assert len(list(loader(Calls(4, scan)))) == 4
    names = os.read(watch, 1 << 20)
    assert b"sem." in names  # multiprocessing's locks
    assert b"torchfix" not in names
