"""The benchmark's kinds of batch, and the job that times one with a DataLoader or with SPDL."""

import os
import random
import resource
import time
from functools import partial
from itertools import cycle, islice
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional

import numpy
import torch
from PIL import Image

from tools.mounts import mount_shared_memory
from torchfix._doctor.parts import Samples, loader, say

PEER = "BENCHMARK_WITH_SPDL"
_IMAGE = torch.rand(3, 224, 224)
_PHOTOS = 64


class Made(Samples):
    """Sample i is `make(i)`."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make, self.size = make, 10**6

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def _first(samples: List[Any]) -> Any:
    return samples[0]


def pair(index: int) -> Any:
    return torch.zeros(16), 1


def _tokens(index: int) -> Any:
    return {f"field_{number}": torch.zeros(128, dtype=torch.long) for number in range(8)}


def _targets(index: int) -> Any:
    return {name: torch.zeros(5, 4) for name in ("boxes", "labels", "areas")}


def _image(index: int) -> Any:
    return torch.ones(3, 224, 224)


def _large_image(index: int) -> Any:
    return torch.ones(3, 600 + index * 37 % 200, 720)  # 5.2 to 6.9 MB


def _write_photos() -> None:
    """Enlarged noise is smooth, as a photograph is."""
    rng = numpy.random.RandomState(0)
    for number in range(_PHOTOS):
        noise = Image.fromarray(rng.randint(0, 256, (38, 50, 3), "uint8"))
        noise.resize((500, 375), Image.BICUBIC).save(f"{number}.jpeg", quality=90)


def _photo(index: int) -> Any:
    left, top = random.randrange(500 - 224), random.randrange(375 - 224)
    with Image.open(f"{index % _PHOTOS}.jpeg") as photo:
        pixels = numpy.array(photo.crop((left, top, left + 224, top + 224)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div_(255), index


class Kind(NamedTuple):
    make: Callable[[int], Any]
    size: int  # of a batch
    collate: Optional[Callable[[List[Any]], Any]]
    count: int  # of the batches that are timed
    is_read: bool = False  # whether the caller reads all of it, as a copy to the GPU does

    def loader(self, **options: Any) -> Any:
        collate = {"collate_fn": self.collate} if self.collate else {}
        return loader(Made(self.make), **{"batch_size": self.size, **collate, **options})


KINDS: Dict[str, Kind] = {
    "two": Kind(pair, 4, None, 1000),
    "eight": Kind(_tokens, 4, None, 400),
    "many": Kind(_targets, 32, list, 40),
    "images": Kind(lambda index: _IMAGE, 32, None, 100, True),
    "stack": Kind(lambda index: _IMAGE, 32, torch.stack, 100, True),
    "lists": Kind(_large_image, 8, list, 60, True),
    "arrays": Kind(lambda index: numpy.ones((3, 512, 512), "float32"), 8, list, 60, True),
    "fresh": Kind(_image, 32, None, 100, True),
    "crowd": Kind(_image, 64, list, 20, True),
    "bytes": Kind(lambda index: bytes(8 << 20), 1, _first, 30),
    "strings": Kind(lambda index: "x", 1, None, 3000),
    "jpeg": Kind(_photo, 32, None, 24, True),
}


def _read(batch: Any) -> None:
    for part in batch if isinstance(batch, (list, tuple)) else [batch]:
        torch.as_tensor(part).sum()


def _with_spdl(kind: Kind) -> Iterator[Any]:
    """Two processes, which each have a pool and as many batches ready as a worker has."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    source = partial(kind.loader, num_workers=0)
    pools = [SharedMemorySegmentPool(64 << 20, 4) for _ in range(2)]
    workers = [iterate_in_subprocess(source, buffer_size=2, arena=pool) for pool in pools]
    iterators = [iter(worker) for worker in workers]
    for each, pool in zip(iterators, pools):
        next(each)
        pool.unlink()  # Its process has it now. This job is killed, and would leave it in /dev/shm.
    for each in cycle(iterators):
        yield next(each)


def per_batch(name: str, condition: str = "") -> None:
    kind = KINDS[name]
    torch.set_num_threads(1)
    if name == "jpeg":
        _write_photos()
    if condition == "ulimit":
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if condition == "shm":
        _shrink_mount()
    batches = _with_spdl(kind) if PEER in os.environ else iter(kind.loader())
    for count in (kind.count // 3, kind.count):  # The first round warms up.
        start = time.perf_counter()
        for _ in range(count):
            batch = next(batches)
            if kind.is_read:
                _read(batch)
    say("value", (time.perf_counter() - start) / count)


def to_device(name: str) -> None:
    """The batches a second that are pinned, and then copied to the GPU."""
    kind = KINDS[name]
    torch.set_num_threads(1)
    batches = iter(kind.loader(pin_memory=True))
    for count in (kind.count // 3, kind.count):  # The first round warms up.
        start = time.perf_counter()
        for batch in islice(batches, count):
            batch.cuda(non_blocking=True)
        torch.cuda.synchronize()
    say("value", count / (time.perf_counter() - start))


def in_use() -> int:
    """The machine's private and shared memory."""
    with open("/proc/meminfo") as file:
        lines = [line.split() for line in file]
    return sum(int(line[1]) << 10 for line in lines if line[0] in ("AnonPages:", "Shmem:"))


def epoch(name: str, size: int, step: float) -> None:
    """Its watcher takes the peak of `in_use`. A step lasts that many seconds."""
    torch.set_num_threads(1)
    for batch in islice(KINDS[name].loader(batch_size=size, num_workers=4), 40):
        _read(batch)
        time.sleep(step)


def _shrink_mount() -> None:
    """To Docker's default. Stock torch would die of that, so it keeps its room."""
    if "TORCHFIX_DISABLE" not in os.environ and not mount_shared_memory(64):
        raise OSError("cannot make a private mount here")
