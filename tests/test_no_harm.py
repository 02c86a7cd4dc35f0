"""With no signal, batches, order, seeds, exceptions and warnings are those of stock torch."""

import random
import sys
import warnings

import pytest
import torch
from support import OPTIONS, RELEASE, Iterable, job

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

CASES = 24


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
    kind = rng.choice(["map", "subset", "stream", "unbatched"][: 2 if Iterable is object else 4])
    if kind == "stream":
        options.update(shuffle=False, in_order=True)
    if kind == "unbatched":
        options.update(batch_size=None, drop_last=False)
        options["shuffle"] &= RELEASE >= (1, 7)  # some earlier ones refuse that
    if RELEASE == (1, 7) and options["persistent_workers"]:
        options["pin_memory"] = False  # stock 1.7 cannot do both
    return kind, {name: value for name, value in options.items() if name in OPTIONS}


def epoch(batches, limit):
    outcomes, iterator = [], iter(batches)
    while len(outcomes) != limit:
        try:
            outcomes.append(repr(next(iterator).tolist()))
        except StopIteration:
            break
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {str(error).split('Worker')[0][-40:]}")
    return outcomes


def run_cases():
    parts.allow_pinning()
    for case in range(CASES):
        rng = random.Random(case)
        kind, options = draw(rng)
        in_order = options.get("in_order", True)
        size = rng.randint(3, 14)
        dataset = (NoisyStream if kind == "stream" else Noisy)(size, rng.randint(0, 40), in_order)
        if kind == "subset":
            dataset = torch.utils.data.Subset(dataset, range(1, size))
        # A persistent loader's next epoch depends on what its workers did after a `break`.
        limit = 1 if options.get("persistent_workers") and in_order and case % 2 else None
        torch.manual_seed(case)
        random.seed(case)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            batches = loader(dataset, worker_init_fn=None, **options)
            if hasattr(batches, "_IterableDataset_len_called"):
                len(batches)
            epochs = [epoch(batches, limit), epoch(batches, None)]
            del batches
        told = [str(w.message).split(" at 0x")[0] for w in caught if w.category is UserWarning]
        seeds = torch.rand(1).item(), random.random()
        say("case", kind, options, [e if in_order else sorted(e) for e in epochs], seeds, told)


def test_a_run_without_signals_is_that_of_stock_torch(launch):
    stock, patched = launch(run_cases, TORCHFIX_DISABLE="1"), launch(run_cases)
    patched.finish(limit=120)
    stock.wait_for("case", CASES, limit=120)
    assert patched.said("case") == stock.said("case")
    assert any("KeyError" in case for case in stock.said("case"))


@job
@pytest.mark.parametrize("size", [900, 40000])
def test_tasks_keep_their_order_when_they_outgrow_the_pipe(size):
    tasks = [[0], list(range(size)), [2], torch.arange(3), *([[4] * size] * 6), [5]]
    options = {"prefetch_factor": 16} if "prefetch_factor" in OPTIONS else {}
    batches = loader(list(range(40000)), batch_sampler=tasks, num_workers=1, **options)
    assert [batch.tolist() for batch in batches] == [list(map(int, task)) for task in tasks]


@job
def test_no_code_of_ours_runs_for_a_batch_without_workers():
    list(loader(Samples(2)))  # so that every patch is in place
    batches, modules = iter(loader(Samples(3), num_workers=0)), set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    next(batches)
    sys.setprofile(None)
    assert {name for name in modules if name.startswith("torchfix")} == {parts.__name__}
