"""Seeded loaders, datasets and ways to leave a loop, on stock torch and with torchfix."""

import multiprocessing
import os
import random
import sys
import warnings
from contextlib import suppress

import pytest
import torch
from support import LONG, OPTIONS, RELEASE, Iterable, allow_pinning, job, parity, workers_of

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

CASES = 16 if sys.platform == "linux" else 2  # for each seed; a spawned worker takes seconds


def noisy(index, bad, seeded):
    if index == bad:
        raise KeyError(f"sample {index}")
    noise = [random.random(), torch.rand(1).item()] if seeded else []
    return torch.tensor([float(index), *noise])


class Noisy(Samples):
    def __init__(self, size, bad, seeded):
        self.size, self.bad, self.seeded = size, bad, seeded

    def __getitem__(self, index):
        return noisy(index, self.bad, self.seeded)


class NoisyBatches(Noisy):
    def __getitems__(self, batch):
        assert type(batch) is list
        return [self[index] for index in batch]


class NoisyStream(Iterable):
    def __init__(self, size, bad, seeded):
        self.size, self.bad, self.seeded = size, bad, seeded

    def __len__(self):
        return self.size  # too small with several workers, so torch warns

    def __iter__(self):
        share = self.size - torch.utils.data.get_worker_info().id
        return (noisy(index, self.bad, self.seeded) for index in range(share))


def draw(rng):
    options = {
        "num_workers": rng.randint(1, 3),
        "batch_size": rng.randint(1, 5),
        "shuffle": rng.random() < 0.5,
        "drop_last": rng.random() < 0.5,
        "prefetch_factor": rng.randint(1, 3),
        "in_order": rng.random() < 0.8,
        "persistent_workers": rng.random() < 0.5,
        "pin_memory": rng.random() < 0.4,
    }
    kinds = ["map", "subset", "nested", "batched", "stream", "unbatched"]
    kind = rng.choice(kinds[:4] if Iterable is object else kinds)
    if kind == "stream":
        options.update(shuffle=False, in_order=True)
        # Before that, timing decides at which worker the next epoch begins, on stock too.
        options["persistent_workers"] &= RELEASE >= (1, 12)
    if kind == "unbatched":
        options.update(batch_size=None, drop_last=False)
        options["shuffle"] &= RELEASE >= (1, 7)  # some earlier ones refuse that
    if RELEASE == (1, 7) and options["persistent_workers"]:
        options["pin_memory"] = False  # stock 1.7 cannot do both
    return kind, {name: value for name, value in options.items() if name in OPTIONS}


def note_exit(worker_id):
    multiprocessing.util.Finalize(None, os.mkdir, [f"exit-{worker_id}"], exitpriority=0)


def epoch(batches, way):
    """The batches and errors of one pass, and what the program finds on the line after it."""
    outcomes, held = [], [iter(batches)]
    workers = workers_of(held[0])
    if way in ("break", "exception"):
        with suppress(KeyError, ZeroDivisionError):
            for batch in held.pop():
                outcomes.append(repr(batch.tolist()))
                assert way == "break" or 1 / 0
                break
    while held and (way == "end" or not outcomes):
        try:
            outcomes.append(repr(next(held[0]).tolist()))
        except StopIteration:
            break
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {str(error).split('Worker')[0][-40:]}")
    if way == "method":
        held[0]._shutdown_workers()
    if way == "del":
        held.clear()
    exits = sorted(name for name in os.listdir(".") if name.startswith("exit-"))
    for name in exits:
        os.rmdir(name)
    return outcomes, [worker.exitcode for worker in workers], exits


@parity(LONG)
@pytest.mark.parametrize("seed", range(3))
def test_random_loaders(seed):
    allow_pinning()
    for case in range(seed * CASES, (seed + 1) * CASES):
        rng = random.Random(case)
        kind, options = draw(rng)
        in_order, persists = options.get("in_order", True), options.get("persistent_workers")
        way = rng.choice(["end", "break", "exception", "del", "method"][: 4 if persists else 5])
        way = way if in_order else "end"
        size = rng.randint(3, 14)
        # On stock, a kept traceback of the dataset's error would keep the workers.
        bad = -1 if way != "end" else rng.randint(0, 20)
        dataset = {"stream": NoisyStream, "batched": NoisyBatches}.get(kind, Noisy)
        dataset = dataset(size, bad, in_order)
        if kind == "nested":
            dataset = torch.utils.data.Subset(dataset, range(size))
            dataset = torch.utils.data.Subset(dataset + dataset, range(size + 2))
        if kind in ("subset", "nested", "batched"):
            dataset = torch.utils.data.Subset(dataset, range(1, size))
        torch.manual_seed(case)
        random.seed(case)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            batches = loader(dataset, worker_init_fn=note_exit, **options)
            if hasattr(batches, "_IterableDataset_len_called"):
                len(batches)
            for each in (way, "end"):
                outcomes, *after = epoch(batches, each)
                say(kind, options, each, outcomes if in_order else sorted(outcomes), after)
            if persists:
                batches._iterator._shutdown_workers()
                for number in range(options["num_workers"]):
                    os.rmdir(f"exit-{number}")
        told = [str(w.message).split(" at 0x")[0] for w in caught if w.category is UserWarning]
        say(torch.rand(1).item(), random.random(), told)


@job
@pytest.mark.parametrize("size", [900, 40000])
def test_tasks_keep_their_order_when_they_outgrow_the_pipe(size):
    tasks = [[0], list(range(size)), [2], torch.arange(3), *([[4] * size] * 6), [5]]
    options = {"prefetch_factor": 16} if "prefetch_factor" in OPTIONS else {}
    batches = loader(list(range(40000)), batch_sampler=tasks, num_workers=1, **options)
    assert [batch.tolist() for batch in batches] == [list(map(int, task)) for task in tasks]


@job
def test_no_code_of_ours_runs_for_a_batch_without_workers():
    if RELEASE >= (1, 2):  # before that, iterators with and without workers have one class
        list(loader(Samples(2)))  # so that every patch is in place
    batches, modules = iter(loader(Samples(3), num_workers=0)), set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    next(batches)
    sys.setprofile(None)
    assert {name for name in modules if name.startswith("torchfix")} == {parts.__name__}
