"""On jobs with a known bottleneck, `profile` is right, and following its advice helps.

These compare speeds, so they need an idle machine with 2 cores. `./dev frameworks` runs them.
"""

import hashlib
import itertools
import os
import re
import time

import numpy
import pytest
import torch
from support import Iterable, first, linux, profile

from torchfix._doctor.parts import Samples, loader, say

pytestmark = [pytest.mark.frameworks, linux("/proc")]


class Jpegs(Samples):
    def __init__(self, is_drafted=False):
        from PIL import Image

        pixels = numpy.random.RandomState(0).randint(0, 255, (60, 80, 3), dtype="uint8")
        Image.fromarray(pixels).resize((1600, 1200)).save("photo.jpg")
        self.size, self.is_drafted = 10**6, is_drafted

    def __getitem__(self, index):
        from PIL import Image

        with Image.open("photo.jpg") as image:
            if self.is_drafted:
                image.draft("RGB", (200, 150))
            image.load()
            return torch.from_numpy(numpy.array(image.crop((0, 0, 64, 64))))


class EvenJpegs(Jpegs):
    """Each sample takes 20 ms of CPU time, however the host's speed changes between two runs."""

    def __getitem__(self, index):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            sample = super().__getitem__(index)
        return sample


def reads_from_the_network(index):
    time.sleep(0.01)


def computes():
    end = time.perf_counter() + 0.003
    while time.perf_counter() < end:
        pass


def computes_and_releases_the_gil(index):
    computes()
    hashlib.sha512(bytes(200_000))


def pads_in_python(samples):
    batch = torch.zeros(len(samples), 1000)
    for row, column in itertools.product(range(len(samples)), range(1000)):
        batch[row, column] = samples[row][column % 4]
    return batch


def pads_in_torch(samples):
    return torch.stack(samples).repeat(1, 250)


def is_sometimes_slow(index):
    time.sleep(0.001 if index % 200 else 0.4)


class Shards(Iterable):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        while torch.utils.data.get_worker_info().id < self.count:
            time.sleep(0.005)
            yield 0


class Notes(Samples):
    def __init__(self, is_array):
        notes = [f"{n:0300}" for n in range(600_000)]
        self.notes, self.size = numpy.array(notes, dtype="S") if is_array else notes, 10**4

    def __getitem__(self, index):
        return sum(map(len, self.notes[index * 60 : index * 60 + 60]))


JOBS = {
    "jpeg": lambda drafted=False: (Jpegs(drafted), {}),
    "even": lambda: (EvenJpegs(is_drafted=True), {"batch_size": 2}),
    "storage": lambda: (Samples(10**6, reads_from_the_network), {}),
    "python": lambda: (Samples(10**6, computes_and_releases_the_gil), {"batch_size": 32}),
    "collate": lambda name="pads_in_python": (Samples(10**6), {"collate_fn": globals()[name]}),
    "short": lambda: (Samples(32), {}),
    "uneven": lambda: (Samples(10**6, is_sometimes_slow), {"collate_fn": first}),
    "shards": lambda count=1: (Shards(count), {}),
    "notes": lambda is_array=False: (Notes(is_array), {}),
}


def train(name, args, options, step, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    dataset, own = JOBS[name](*args)
    source = loader(dataset, **{"batch_size": 8, **own, **options})
    for count, _ in enumerate(batch for _ in itertools.count() for batch in source):
        time.sleep(step)  # as for a GPU
        if count == 8:
            say("ready")


@pytest.fixture
def measure(launch):
    def measure(name, *args, step=0.005, cores=2, **options):
        with launch(train, name, args, options, step, cores) as job:
            job.wait_for("ready")
            ((found,),) = [process["loaders"] for process in profile(job.pid, 4)]
        print(name, args, options, *map(found.get, ("verdict", "batches_per_second", "advice")))
        return found

    return measure


def gain(before, after):
    return after["batches_per_second"] / before["batches_per_second"]


def workers_advised(found):
    return int(re.match(r"Try num_workers=(\d+)", found["advice"][0]).group(1))


def test_jpeg_decoding(measure):
    before = measure("jpeg")
    hot = before["hot_lines"][0]
    assert before["waiting_share"] > 0.6 and before["bound_by"] == "cpu"
    assert hot["file"] == __file__ and hot["calls"] == "load in PIL/ImageFile.py"
    assert before["advice"][0].startswith("Give the job more cores")
    assert before["advice"][1].startswith(f"Speed up line {hot['line']}")
    assert gain(before, measure("jpeg", True)) > 1.3


def test_a_line_that_holds_the_gil_for_less_than_the_switch_interval(measure):
    found = measure("python", num_workers=1)
    share = sum(line["share"] for line in found["hot_lines"] if line["function"] == "computes")
    assert found["bound_by"] == "cpu" and share > 0.5


def test_too_few_workers(measure):
    before = measure("even", num_workers=1)
    assert before["bound_by"] == "cpu" and workers_advised(before) == 2
    after = measure("even", num_workers=2)
    assert gain(before, after) > 1.6 and "not more workers" in after["advice"][0]
    assert gain(after, measure("even", num_workers=4)) < 1.2


def test_too_few_cores(measure):
    before = measure("even", cores=1)
    assert re.match("Give the job more cores.* of 1 that .* The machine has", before["advice"][0])
    assert gain(before, measure("even", cores=2)) > 1.6


def test_slow_storage(measure):
    before = measure("storage")
    assert before["waiting_share"] > 0.7 and before["bound_by"] == "io"
    assert before["hot_lines"][0]["function"] == "reads_from_the_network"
    assert gain(before, measure("storage", num_workers=workers_advised(before))) > 3


def test_a_slow_collate_function(measure):
    before = measure("collate")
    assert before["bound_by"] == "cpu" and before["hot_lines"][0]["function"] == "pads_in_python"
    assert before["advice"][1].startswith("Speed up collate_fn")
    assert gain(before, measure("collate", "pads_in_torch")) > 1.5


def test_short_epochs(measure):
    before = measure("short")
    assert before["waiting_share"] > 0.4 and "persistent_workers=True" in before["advice"][0]
    assert gain(before, measure("short", persistent_workers=True)) > 1.5


def test_a_slow_sample_now_and_then(measure):
    before = measure("uneven", num_workers=4)
    assert before["advice"][0].startswith("Raise prefetch_factor")
    assert gain(before, measure("uneven", num_workers=4, prefetch_factor=32)) > 1.5


def test_a_stream_with_too_few_shards(measure):
    before = measure("shards", num_workers=4)
    assert "more shards" in before["advice"][0]
    assert gain(before, measure("shards", 4, num_workers=4)) > 3


def test_a_list_of_python_objects(measure):
    before, after = (measure("notes", is_array, step=0.02) for is_array in (False, True))
    assert "in NumPy arrays" in before["advice"][0] and after["advice"] == []
    growths = [found["workers"][0]["private_growth_bytes"] for found in (before, after)]
    assert growths[0] > 10 << 20 and growths[1] < 2 << 20


def test_no_bottleneck(measure):
    found = measure("jpeg", step=0.2)
    assert found["waiting_share"] < 0.05 and (found["bound_by"], found["advice"]) == (None, [])
