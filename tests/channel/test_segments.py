"""Promise 13: a large batch travels in a segment that is used again, but never while it is held."""

import os
import pickle
import random
import sys
import threading
from functools import partial

import numpy
import pytest
import torch
from support import (
    LARGE,
    LONG,
    OPTIONS,
    Calls,
    allow_pinning,
    descriptors,
    file_of,
    first,
    fix,
    job,
    large,
    linux,
    persistent,
    results,
    said,
    segments_of,
    until,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = linux("segments")
collate = torch.utils.data.dataloader.default_collate
WAYS = {
    "collated": (large, collate),
    "stacked": (large, torch.stack),
    "listed": (large, list),
    "changing": (lambda index: large(index, LARGE + 100 * (index % 7)), list),
    "arrays": (lambda index: large(index).numpy(), list),
}


def keeps_up(worker_id):
    """A busy machine can make any worker wait, which would have it free its spare segments."""
    sys.modules["torchfix._adapters.torch.transfer"].TorchTransfer.give_back = lambda self: False


def batches_of(way, count, **options):
    sample, function = WAYS[way]
    options = {"num_workers": 1, "worker_init_fn": keeps_up, **options}
    return loader(Calls(2 * count, sample), batch_size=2, collate_fn=function, **options)


@fix("shared_memory")
@job(start_method="fork")
@pytest.mark.parametrize("way", WAYS)
def test_a_few_segments_serve_all_batches(way):
    files = set()
    for number, batch in enumerate(batches_of(way, 100)):
        assert [(float(s.min()), float(s.max())) for s in batch] == [
            (index, index) for index in (2 * number, 2 * number + 1)
        ]
        files.add(file_of(batch[1]))
    assert len(files) <= 25


@job(start_method="fork", TORCHFIX_DISABLE="shared_memory")
def test_the_setting_turns_that_off():
    batches = loader(Calls(20, large), num_workers=1)
    assert all("/dev/shm/torch_" in file_of(batch)[-1] for batch in batches)


@fix("shared_memory")
@job(start_method="fork")
def test_a_kernel_whose_locks_do_not_last_gets_a_new_segment_each_time():
    import fcntl

    fcntl.flock = lambda *args: None
    kept = list(batches_of("collated", 30))
    assert [float(batch[0, 0]) for batch in kept] == list(range(0, 60, 2))
    assert "memfd" in file_of(kept[-1])[-1]


# Random batches, holders and orders of dropping.


def random_sample(seed, index):
    rng = random.Random(seed * 1000 + index // 2)  # The two samples of a batch have one shape.
    sample = []
    for field in range(rng.choice([1, 1, 2, 3, 18])):
        size = rng.choice([3, LARGE, LARGE, LARGE + 5000, 3 * LARGE])
        values = torch.arange(size, dtype=torch.float32) + index * 100 + field
        sample.append(values.to(rng.choice([torch.float32, torch.float64, torch.int32])))
    return sample


class Remembers:
    """A collate function that keeps some batches for a while, as one that mixes them does."""

    def __init__(self, seed):
        self.seed, self.kept = seed, []

    def __call__(self, samples):
        rng = random.Random(self.seed + int(samples[0][0][0]))
        for batch, copy in self.kept:
            assert batch.equal(copy)
        way = rng.choice(["collate", "collate", "stack", "arrays"])
        fields = collate(samples) if way == "collate" else [torch.stack(f) for f in zip(*samples)]
        self.kept = self.kept[-2:] + [(fields[0], fields[0].clone())] * (rng.random() < 0.3)
        return [field.numpy() for field in fields] if way == "arrays" else fields


def is_right(thing, expected):
    thing = thing.numpy() if torch.is_tensor(thing) else thing
    return thing.dtype == expected.dtype and numpy.array_equal(thing, expected)


def in_child(thing, expected):
    """Gives a function that has a forked child check what it has inherited, and then exit."""
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        os.read(reader, 1)
        os._exit(int(not is_right(thing, expected)))
    return lambda: os.write(writer, b"x") and not os.waitpid(pid, 0)[1]


def serve(requests, answers):
    held = {}
    for key, thing, expected in iter(requests.get, None):
        if thing is None:
            answers.put(is_right(held.pop(key), expected))
        else:
            held[key], thing = thing, None
            answers.put(True)


@job(LONG, start_method="fork")
@pytest.mark.parametrize("seed", range(6))
def test_a_batch_never_changes_while_anything_holds_it(seed):
    parts.warnings.simplefilter("ignore")
    allow_pinning()
    rng, dataset = random.Random(seed), Calls(160, partial(random_sample, seed))
    requests, answers = torch.multiprocessing.Queue(), torch.multiprocessing.Queue()
    other = torch.multiprocessing.Process(target=serve, args=(requests, answers), daemon=True)
    other.start()

    def ask(*request):
        requests.put(request)
        return answers.get()

    def hold(thing, expected, key):
        array = thing.numpy() if torch.is_tensor(thing) else thing
        ways = ["itself", "view", "array", "child", "process", "array and process"]
        way, is_in_segment = rng.choice(ways), "memfd" in file_of(thing)[-1]
        if way == "child":
            return in_child(thing, expected)
        if "process" in way and ask(key, thing, None) and way == "process":
            return partial(ask, key, None, expected)
        if way == "view":
            return partial(is_right, thing[1, -2:], expected[1, -2:])
        # A queue frees the memory of a tensor that is not in a segment, as with no workers.
        is_array = way == "array" or ("array" in way and is_in_segment)
        return partial(is_right, array if is_array else thing, expected)

    options = {"batch_size": 2, "pin_memory": seed == 5, "prefetch_factor": rng.randint(1, 3)}
    options = {name: value for name, value in options.items() if name in OPTIONS}
    batches = loader(dataset, collate_fn=Remembers(seed), num_workers=1 + seed % 2, **options)
    plain, checks = iter(loader(dataset, batch_size=2, num_workers=0)), []
    for number, batch in enumerate(batches):
        expected = [field.numpy() for field in next(plain)]
        assert len(batch) == len(expected) and all(map(is_right, batch, expected))
        field = rng.randrange(len(batch))
        if rng.random() < 0.6:
            checks.append(hold(batch[field], expected[field], number))
        del batch
        while checks and rng.random() < 0.33:
            assert checks.pop(rng.randrange(len(checks)))()
    assert number == 79 and all(check() for check in checks)
    requests.put(None)
    other.join()


@job(start_method="fork")
def test_an_array_stays_right_when_its_batch_goes_on_a_queue():
    queue, arrays = torch.multiprocessing.Queue(), []
    for number, batch in enumerate(batches_of("collated", 30)):
        if number < 5:
            arrays.append(batch.numpy())
            queue.put(batch)
            queue.get()
    assert [set(array[0]) for array in arrays] == [{0}, {2}, {4}, {6}, {8}]


class Rows(Samples):
    def __init__(self, batch):
        self.size, self.batch, self.array = 2, batch, batch.numpy()

    def __getitem__(self, index):
        return self.batch[index], float(self.array.sum())


@job(start_method="fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_array_stays_right_when_its_batch_is_another_loaders_dataset(method):
    dataset = Rows(*batches_of("collated", 1))
    os.environ["TORCHFIX_START_METHOD"] = method
    assert [total for _, total in loader(dataset, collate_fn=first, num_workers=1)] == [LARGE] * 2
    assert "memfd" in file_of(dataset.array)[-1] and dataset.array.sum() == LARGE


def collates_in_a_child(index):
    parts.warnings.simplefilter("ignore")
    mine = collate([large(index)])
    check = in_child(mine, large(index).numpy()[None])
    del mine
    for _ in range(3):
        collate([large(-1)])
    pid = os.fork()
    if not pid:
        os._exit(int("memfd" in file_of(collate([large(-1)]))[-1]))
    return check(), os.waitpid(pid, 0)[1]


@job(start_method="fork")
def test_a_workers_forked_child_keeps_its_batch_and_takes_no_segment():
    assert results(collates_in_a_child, 2) == [(True, 0)] * 2


def collates_on_threads(index):
    def work(value):
        for _ in range(200):
            batch = collate([large(value)])
            os.sched_yield()
            seen.add(float(batch.min()) == float(batch.max()) == value)

    seen, threads = set(), [threading.Thread(target=work, args=[value]) for value in range(4)]
    sys.setswitchinterval(1e-6)
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    return seen


@job(start_method="fork")
def test_a_datasets_threads_can_collate_side_by_side():
    assert results(collates_on_threads) == [{True}]


def pads(samples):
    """As collate functions do that have taken torch's for a model."""
    parts.warnings.simplefilter("ignore")
    batch = samples[0].new(samples[0].storage()._new_shared(len(samples[0])))
    batch[:1] = 1
    return batch


@job(start_method="fork")
@pytest.mark.parametrize("size", [1000, LARGE])
def test_shared_memory_for_a_collate_function_of_the_programs_is_zeroed(size):
    def sample(index):
        collate([large(7, size)])
        return large(7, size)

    batches = loader(Calls(20, sample), collate_fn=pads, worker_init_fn=keeps_up)
    assert {float(batch.sum()) for batch in batches} == {1}


# What arrives.


def views(size):
    table = torch.arange(4.0 * size).view(4, size)
    made = [table[2], table[:, 1], table.t(), table[0].expand(3, size), table[:0], table[1, 1]]
    made += [table, table.half()[1], table.byte(), table.char(), table > 9, table.long().t()]
    if hasattr(torch, "bfloat16"):
        made.append(table.to(torch.bfloat16))
    if hasattr(torch, "complex"):
        number = torch.complex(table, table + 1)
        made += [number.conj(), number[1].conj(), number.conj().imag, number.real]
    return made


def facts(tensors):
    parts.warnings.simplefilter("ignore")
    storages = {}
    return [
        (each.dtype, each.shape, each.stride(), each.storage_offset(), each.storage().size())
        + (storages.setdefault(each.storage().data_ptr(), len(storages)),)
        + ((each * 1 if each.dtype == getattr(torch, "complex64", 0) else each.double()).tolist(),)
        for each in tensors
    ]


@job(start_method="fork")
@pytest.mark.parametrize("size", [5, LARGE // 4])
def test_values_dtypes_strides_and_sharing_arrive_as_they_are(size):
    expected = facts(views(size))
    assert [facts(batch) == expected for batch in results(lambda _: views(size), 3)] == [True] * 3


@job(start_method="fork")
def test_a_storage_in_a_larger_segment_has_only_its_own_bytes():
    parts.warnings.simplefilter("ignore")
    sizes = [LARGE + 1000 - number for number in range(20)]
    batches = loader(Calls(20, lambda index: large(index, sizes[index])), worker_init_fn=keeps_up)
    assert [batch.storage().size() for batch in batches] == sizes


def arrays(index):
    table = numpy.arange(4.0 * LARGE).reshape(4, -1)
    fixed = table.copy()
    fixed.flags.writeable = False
    records = numpy.zeros(LARGE, [("name", "U2"), ("time", "M8[s]")])
    odd = [table.astype(">f4"), table[0].astype(object), records, table.view(numpy.matrix)]
    return [table, table.T, table[:, ::2], table[:1, :3], fixed, *odd]


@job(start_method="fork")
def test_arrays_arrive_as_from_a_pickle():
    def describe(array):
        flags = array.flags
        return type(array), array.dtype, array.strides, flags.writeable, array.tolist()

    (batch,) = results(arrays)
    expected = pickle.loads(pickle.dumps(arrays(0), 3))
    assert [describe(a) == describe(b) for a, b in zip(batch, expected)] == [True] * 9


@job(start_method="fork")
def test_a_forked_child_that_changes_an_array_leaves_its_parents_alone():
    parts.warnings.simplefilter("ignore")
    (array,) = results(lambda index: numpy.zeros(LARGE))
    pid = os.fork()
    if not pid:
        array += 1
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0 and not array.any()


class Buffer:
    """It gives pickle its memory without a copy (PEP 574), as Arrow's buffers do."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Buffer, (pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data),)


@pytest.mark.skipif(sys.version_info < (3, 8), reason="needs Python 3.8")
@fix("shared_memory")
@job(start_method="fork")
def test_other_buffers_travel_in_segments_too():
    def contents(index):
        return [bytes([index]) * size for size in [9] + [4 * LARGE] * 20]

    for index, batch in enumerate(results(lambda index: list(map(Buffer, contents(index))), 3)):
        assert [bytes(each.data) for each in batch] == contents(index)
        assert "memfd" in file_of(numpy.frombuffer(batch[1].data))[-1]


class Reader(Samples):
    def __init__(self, size):
        self.size, self.buffer = 12, numpy.zeros(size)

    def __getitem__(self, index):
        self.buffer[:] = index
        say("loaded")
        return self.buffer, bytes(1 << 20)  # That fills the socket, so the next write has to wait.


@fix("1")
@job
@pytest.mark.parametrize("size", [4, LARGE])
def test_a_batch_is_pickled_before_the_dataset_can_change_it(size):
    batches = iter(loader(Reader(size), collate_fn=first, num_workers=1))
    until(lambda: said("loaded") == 2)
    assert [set(buffer) for buffer, _ in batches] == [{index} for index in range(12)]


# What the dataset keeps.


@job(start_method="fork")
@pytest.mark.parametrize("start", [0, 3])
def test_a_table_that_comes_with_each_batch_is_shared_once(start):
    table = large(1)
    kept = results(lambda index: (large(index), table if index >= start else None), 20)
    assert len({each.data_ptr() for _, each in kept[start:]}) == 1 + bool(start)


@job(start_method="fork")
def test_a_huge_table_is_not_copied_for_one_row():
    table = torch.zeros(100, 2 * LARGE)
    kept = results(lambda index: table[index] if index else large(0), 4)
    assert len({row.data_ptr() - 4 * row.storage_offset() for row in kept[1:]}) == 1


# Memory.


def held_by(pid):
    """The bytes in the segments that a process has open or mapped."""
    return sum(segments_of(pid).values())


@fix("shared_memory")
@job(start_method="fork")
def test_a_kept_batch_takes_no_descriptor_and_the_pool_is_bounded():
    batches = iter(batches_of("listed", 150))
    before, kept = descriptors(), [next(batches) for _ in range(140)]
    assert descriptors() == before and len(kept) == 140
    assert 0 < len(segments_of(workers_of(batches)[0].pid)) <= 64 + 4


@job(start_method="fork")
@pytest.mark.parametrize("count", [4, 40])
def test_one_tensor_that_is_kept_does_not_keep_its_batchs_memory(count):
    batches = loader(Calls(10 * count, large), batch_size=count, collate_fn=list)
    kept = []
    for batch in batches:
        assert sum(part.sum() for part in batch)
        kept += batch[0], batch[-1]
    del batch
    assert held_by(os.getpid()) <= 1.13 * len(kept) * 4 * LARGE


@job(start_method="fork")
def test_batches_that_were_kept_and_dropped_leave_no_memory_while_the_loader_runs():
    def sample(index):
        return large(index, 40 * LARGE if index < 30 else LARGE)

    batches = iter(loader(Calls(200, sample), num_workers=1, worker_init_fn=keeps_up))
    kept = [next(batches) for _ in range(30)]
    assert sum(batch.sum() for batch in kept)
    del kept
    for _ in range(40):
        next(batches)
    assert held_by(os.getpid()) + held_by(workers_of(batches)[0].pid) < 40 * 4 * LARGE


@persistent
@job(start_method="fork")
def test_an_idle_worker_gives_its_memory_back():
    batches = batches_of("collated", 20, persistent_workers=True, worker_init_fn=None)
    assert max(batch.sum() and held_by(os.getpid()) for batch in batches)
    until(lambda: not held_by(os.getpid()) + held_by(workers_of(batches._iterator)[0].pid))


@job(start_method="fork")
def test_neither_a_forked_child_nor_an_ended_loader_keeps_a_segment():
    parts.warnings.simplefilter("ignore")
    batches = iter(batches_of("collated", 20))
    for _ in range(9):
        next(batches).sum()
    assert held_by(os.getpid())
    # A loader's worker is such a child, on any Python.
    assert results(lambda index: segments_of(os.getpid())) == [{}]
    del batches
    assert not segments_of(os.getpid())
