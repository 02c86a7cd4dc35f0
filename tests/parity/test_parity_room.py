"""Where stock torch has room for a batch, that batch arrives as it does there."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import Calls, allow, first, large, limit_files, linux, parity, results, small_shm

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = linux("/dev/shm")


@pytest.mark.usefixtures("can_mount")
@parity(start_method="fork")
def test_a_datasets_tensor_that_fits_a_small_mount_is_shared_in_place():
    small_shm(64)
    table = torch.zeros(4, 2 << 20)  # 32 MB

    def load(index):
        if index:
            parts.wait_for()
        return table[index], float(table[0, 0])

    batches = iter(loader(Calls(2, load), collate_fn=first, num_workers=1))
    next(batches)[0][0] = 7
    allow()
    row, seen = next(batches)
    say(seen, row.storage_offset())


class Epoch(Samples):
    def __init__(self):
        self.size, self.table = 1, torch.zeros(12 << 20)  # 48 MB

    def __getitem__(self, index):
        parts.wait_for()
        return float(self.table[0])


@pytest.mark.once
@pytest.mark.usefixtures("can_mount")
@parity(start_method="spawn")
def test_a_spawned_worker_shares_a_dataset_that_fits_a_small_mount():
    small_shm(64)
    dataset = Epoch()
    batches = iter(loader(dataset, collate_fn=first, num_workers=1))
    dataset.table[0] = 7
    allow()
    say(list(batches))


class Teacher(Samples):
    def __init__(self, count):
        self.size, self.weights = 1, [torch.zeros(1) for _ in range(count)]

    def __getitem__(self, index):
        parts.wait_for()
        return int(sum(self.weights))


@pytest.mark.once
@parity
@pytest.mark.parametrize("method, limit", [("spawn", 300), ("forkserver", 1024)])
def test_a_dataset_near_a_limit_on_descriptors_stays_shared(method, limit):
    limit_files(limit)
    torch.multiprocessing.set_start_method(method, force=True)
    dataset = Teacher(244)
    batches = iter(loader(dataset, collate_fn=first, num_workers=1))
    for weight in dataset.weights:
        weight += 1
    allow()
    say(list(batches))


@parity(start_method="fork")
def test_a_job_near_its_limit_on_open_files_has_a_table_in_memory_once():
    limit_files(1024)
    table = large(1)
    while os.open(os.devnull, os.O_RDONLY) < 940:
        pass
    say(len({each.data_ptr() for each in results(lambda index: table, 9)}))


@parity(start_method="fork")
def test_a_batch_on_the_programs_own_queue_is_shared_with_its_receiver():
    queue = torch.multiprocessing.Queue()
    for batch in loader(Calls(3, large)):
        queue.put(batch)
        queue.get().add_(10)
        say(float(batch.min()))


@parity(start_method="fork")
def test_a_program_near_its_limit_on_open_files_keeps_what_it_shares():
    limit_files(1024)
    count = torch.zeros(1).share_memory_()
    while os.open(os.devnull, os.O_RDONLY) < 940:
        pass
    for shared in results(lambda index: count, 3):
        shared += 1
    say(count.tolist())


def as_list(tensor):
    return pickle.loads, (pickle.dumps(tensor.tolist()),)


@parity(start_method="fork")
def test_a_reducer_of_the_programs_own_is_used():
    ForkingPickler.register(torch.Tensor, as_list)
    say(results(lambda index: torch.arange(4000)[:2]))
