"""Reports and events name the dataset that holds a sample, beneath Subset and ConcatDataset."""

import gc
import os
import random
import weakref
from functools import partial

import pytest
import torch
from support import (
    LOGGED,
    Calls,
    Stream,
    all_gone,
    dies_at,
    events,
    fix,
    indices,
    iterable,
    job,
    print_no_events,
    said,
    until,
)
from torch.utils.data import ConcatDataset
from torch.utils.data.dataset import Subset, random_split

import torchfix
from torchfix._adapters.torch import sources
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader

KEYS = "worker batch sample source_dataset source_index source_parts".split()
WHERE = [1, 1, 6, "Photos", 13, [1]]
NAMED = "sample 6 of batch 1 (Photos[13] of part 1)"


class Photos(Samples):
    pass


def _at_13(work, index):
    if index == 13:
        work(index)


def shuffled(work=parts.quick):
    """Sample 6 is the second Photos' sample 13, and loading that calls `work`."""
    both = ConcatDataset([Photos(20), Photos(20, partial(_at_13, work))])
    return Subset(both, list(range(39, -1, -1)))


def logged(name):
    until(lambda: any(each["event"] == name for each in events()))
    event = next(each for each in events() if each["event"] == name)
    return [event[key] for key in KEYS], event["message"]


def raises(index):
    raise OSError("image file is truncated")


@fix("stall_report")
@job(**LOGGED)
def test_a_datasets_error():
    with pytest.raises(OSError):
        list(loader(shuffled(raises), batch_size=4))
    keys, message = logged("dataset_error")
    assert keys == WHERE and NAMED in message


@fix("stall_report")
@job(**LOGGED)
def test_an_error_in_collating_lists_the_whole_batch():
    with pytest.raises(OSError):
        list(loader(shuffled(), batch_size=2, collate_fn=raises, num_workers=1))
    keys, message = logged("dataset_error")
    assert keys == [0, 0, None, None, None, None]
    assert "indices [0, 1] (Photos[19] of part 1, Photos[18] of part 1)" in message


@iterable
@fix("stall_report")
@job(**LOGGED)
def test_a_stream_has_a_batch_and_no_sample():
    with pytest.raises(OSError):
        list(loader(Stream(4, raises), num_workers=1))
    assert logged("dataset_error")[0] == [0, 0, None, None, None, None]


@fix("dead_worker")
@job(TORCHFIX_RETRIES="1", **LOGGED)
def test_a_death_and_its_replacement():
    print_no_events()
    assert len(list(loader(shuffled(dies_at(13)), batch_size=4))) == 10
    for keys, message in map(logged, ("worker_death", "worker_replaced")):
        assert keys == WHERE and NAMED in message


@fix("stall_report")
@job(TORCHFIX_STALL_SECONDS="0.3", TORCHFIX_GRACE_SECONDS="0.1", start_method="fork", **LOGGED)
@pytest.mark.parametrize(
    "retries, names", [("0", "stall timeout cut_short"), ("1", "worker_kill timeout")]
)
def test_a_hang(retries, names):
    print_no_events()
    os.environ["TORCHFIX_RETRIES"] = retries
    source = loader(shuffled(parts.blocked), batch_size=4)
    batches = iter(source)
    next(batches)
    until(lambda: said("busy"))
    stuck = torchfix.status()["loaders"][0]["workers"][1]
    assert [stuck["id"], *(stuck[key] for key in KEYS[1:])] == WHERE
    setattr(batches, "_timeout" if hasattr(batches, "_timeout") else "timeout", 1)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    del batches
    for name in names.split():
        # On a busy machine, the start can stall too.
        until(lambda name=name: any(each["event"] == name and is_named(each) for each in events()))


def is_named(event):
    return [event.get(key) for key in KEYS] == WHERE and NAMED in event["message"]


@fix("dead_worker")
@job(**LOGGED)
@pytest.mark.parametrize("change", ["in place", "replaced"])
def test_no_file_is_blamed_if_the_workers_have_other_indices_than_the_main_process(change):
    data = shuffled(waits_and_dies)
    batches = iter(loader(data, batch_size=4))
    if change == "in place":
        data.indices.reverse()
    else:
        data.indices = data.indices[::-1]
    open("go", "w").close()
    with pytest.raises(RuntimeError):
        list(batches)
    assert logged("worker_death")[0] == [1, 1, 6, None, None, None]


def waits_and_dies(index):
    parts.wait_for()
    dies_at(index)(index)


@job
def test_a_wrapped_dataset_is_not_kept():
    gc.disable()
    data = shuffled()
    batches, weak = iter(loader(data, batch_size=8)), weakref.ref(data)
    group = batches._torchfix.group
    assert len(indices(batches)) == 5
    del batches, data
    all_gone()
    assert weak() is None and group.locate(0) is None


class Leaf(Calls):
    def __init__(self, size):
        self.size = size

    def __getitem__(self, index):
        return self, int(index)


def nested(generator, depth):
    if not depth:
        return Leaf(generator.randint(1, 5))
    if generator.random() < 0.5:
        return ConcatDataset([nested(generator, generator.randrange(depth)) for _ in range(3)])
    inner = nested(generator, depth - 1)
    chosen = [generator.randrange(len(inner)) for _ in range(generator.randint(1, 6))]
    split = random_split(inner, [len(inner)])[0].indices
    return Subset(inner, generator.choice([chosen, torch.tensor(chosen), range(len(inner)), split]))


@pytest.mark.parametrize("seed", range(30))
def test_it_finds_what_torch_loads(seed):
    data = nested(random.Random(seed), 4)
    locate = sources.locator(data, is_workers_own=False)
    for index in range(len(data)):
        (leaf, at), found = data[index], locate(index)
        holder, positions = data, list(found.parts)
        while type(holder) is not Leaf:
            holder = holder.dataset if type(holder) is Subset else holder.datasets[positions.pop(0)]
        assert (holder, found.dataset, found.key) == (leaf, "Leaf", at)
    assert locate(len(data)) is None


class Shifted(ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(index + 1)


class Counted(list):
    def __getitem__(self, index):
        raise AssertionError("the program's own code was called")


@pytest.mark.parametrize("inner", [Shifted([Leaf(9)]), Subset(Leaf(9), Counted(range(9)))])
def test_it_stops_at_the_programs_own_code(inner):
    data = Subset(inner, [5])
    assert sources.locator(data, is_workers_own=False)(0)[:2] == (type(inner).__name__, 5)
