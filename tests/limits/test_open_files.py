"""Promise 14: batches do not use up the limits on open files and on memory maps."""

import os
import sys
from contextlib import suppress

import pytest
import torch
from support import (
    Calls,
    descriptors,
    first,
    fix,
    indices,
    job,
    large,
    limit_files,
    linux,
    resource,
    results,
)

from torchfix._channel import segments
from torchfix._doctor import experiments
from torchfix._doctor.parts import Samples, loader

pytestmark = linux("the fix shared_memory")

LIMIT = 256


def number(index):
    return large(index)


def values(tensors):
    return [int(tensor.view(-1)[0]) for tensor in tensors]


def open_all():
    files = []
    with suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    return files


def count_free():
    return len([os.close(each) for each in open_all()])


@fix("shared_memory")
def test_every_batch_can_be_kept(launch):
    experiments.kept_batches(launch(experiments.keep_every_batch))


@fix("shared_memory")
@job
@pytest.mark.parametrize("size", [1, 20])
def test_a_quarter_of_the_limit_stays_free_and_the_limit_stays_as_it_is(size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, 4096))
    batches, kept = loader(Calls(600, number), batch_size=size, collate_fn=list), []
    for _ in range(2):
        kept += [tensor for batch in batches for tensor in batch]
        assert count_free() >= LIMIT // 4
    assert values(kept) == [*range(600)] * 2
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (LIMIT, 4096)


def fields(index):
    return {field: number(field) for field in range(600)}


@fix("shared_memory")
@job
@pytest.mark.parametrize("collate", ["default", "list"])
def test_a_batch_with_more_tensors_than_the_limit(collate):
    limit_files(LIMIT)
    options = {"collate_fn": first} if collate == "list" else {}
    kept = list(loader(Calls(4, fields), **options))
    assert [values(batch.values()) for batch in kept] == [[*range(600)]] * 4
    assert count_free() >= LIMIT // 4


class CountsFree:
    def __reduce__(self):
        return int, (count_free(),)


@fix("shared_memory")
@job(start_method="fork")
def test_a_batch_leaves_the_last_descriptors_of_a_worker_that_has_many_files_open():
    limit_files(128)

    def load(index):
        for each in open_all()[-33:]:  # The mark is 32 from the limit.
            os.close(each)
        return fields(index), CountsFree()

    ((batch, free),) = results(load)
    assert values(batch.values()) == [*range(600)] and free >= 28


@fix("shared_memory")
@job(start_method="fork")
def test_a_worker_that_sends_its_own_tensors_again_and_again_can_still_open_files():
    limit_files(LIMIT)
    own = list(map(number, range(400)))

    def load(index):
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(16)]
        return own[index % 400], len(list(map(os.close, files)))

    batches = loader(Calls(800, load), collate_fn=first, num_workers=1)
    assert values(tensor for tensor, _ in list(batches)) == [*range(400)] * 2


@fix("shared_memory")
@job(start_method="fork")
@pytest.mark.parametrize("free", [[0, 20], [-20, None]], ids=["lowest", "highest"])
def test_a_program_that_has_taken_nearly_all_descriptors_meanwhile(free):
    limit_files(LIMIT)
    batches = iter(loader(Calls(200, number), batch_size=50, collate_fn=list))
    kept = next(batches)
    for each in open_all()[slice(*free)]:
        os.close(each)
    kept += [tensor for batch in batches for tensor in batch]
    assert values(kept) == [*range(200)]


@fix("shared_memory")
@job(start_method="fork")
def test_a_tensor_that_the_program_has_shared_stays_shared_among_many_kept_batches():
    limit_files(LIMIT)
    count, kept = torch.zeros(1).share_memory_(), []
    for shared, label in loader(Calls(300, lambda i: (count, number(i))), collate_fn=first):
        shared += 1
        kept.append(label)
        del shared
    assert float(count) == 300


@fix("shared_memory")
@job(start_method="fork")
def test_more_tensors_as_indices_than_the_limit():
    limit_files(LIMIT)
    dataset, tasks = Calls(400, lambda index: int(index[0])), [list(map(number, range(400)))]
    batches = loader(dataset, batch_sampler=tasks, collate_fn=list)
    assert list(batches) == [[*range(400)]]


@pytest.mark.once
@fix("shared_memory")
@job
@pytest.mark.parametrize("method, limit", [("spawn", LIMIT), ("forkserver", 4096)])
def test_a_dataset_of_more_tensors_than_a_new_process_can_be_given(method, limit):
    limit_files(limit)
    os.environ["TORCHFIX_START_METHOD"] = method
    dataset = [torch.tensor([index]) for index in range(400)]
    with pytest.warns(RuntimeWarning, match="too many to pass.*get copies") as said:
        for _ in range(2):
            batch = next(iter(loader(dataset, batch_size=400, num_workers=1)))
            assert values(batch) == [*range(400)] and count_free() >= LIMIT // 4 - 1
    assert len(said) == 1


def count_maps():
    with open("/proc/self/maps") as maps:
        return sum("/torch_" in line or "memfd:" in line for line in maps)


@fix("shared_memory")
@job(start_method="fork")
@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_quarter_of_the_memory_maps_stays_free(as_arrays):
    segments._most_maps = lambda: 1600  # The real limit is the whole machine's.
    dataset = Calls(1600, lambda index: number(index).numpy() if as_arrays else number(index))
    kept = [each for batch in loader(dataset, batch_size=10, collate_fn=list) for each in batch]
    assert [each[-1] for each in kept] == [*range(1600)] and 1000 <= count_maps() <= 1200


@job(start_method="fork")
def test_leaving_a_loop_of_such_batches_leaks_no_descriptor():
    limit_files(LIMIT)
    indices(loader(Samples(1)))
    before = descriptors()
    for _ in loader(Calls(9, fields), collate_fn=first):
        break
    _ = None
    assert descriptors() == before


def collate_and_list_calls(index):
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
    for _ in range(300):
        torch.utils.data.dataloader.default_collate([large(0)])
    sys.setprofile(None)
    return called


@job(start_method="fork")
def test_collating_runs_no_finalizer_in_which_an_interrupt_would_be_lost():
    (called,) = results(collate_and_list_calls)
    assert "default_collate" in called and "__del__" not in called
