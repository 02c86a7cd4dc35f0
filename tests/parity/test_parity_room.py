"""Where stock torch has room for a batch, that batch arrives as it does there."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import Calls, allow, first, limit_files, linux, parity, results, small_shm

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = linux("/dev/shm")


def shared_files():
    with open("/proc/self/maps") as maps:
        return sum("/dev/shm/torch_" in line for line in maps)


@parity(start_method="fork")
@pytest.mark.parametrize("collate", ["default", "list"])
def test_far_from_the_limits_each_tensor_is_a_file_in_dev_shm(collate):
    limit_files(1024)
    options = {"collate_fn": list} if collate == "list" else {}
    kept = list(loader(Samples(400), batch_size=2, **options))
    say(shared_files(), {batch[0].is_shared() for batch in kept})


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
