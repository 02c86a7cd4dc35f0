"""What the benchmark runs, each in a process of its own. Most say one `value`."""

import gc
import multiprocessing
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections import deque
from itertools import islice
from typing import Any, List

import numpy
from batches import Made, pair

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

now = time.perf_counter


class Constant(Samples):
    def __init__(self, sample: Any, size: int) -> None:
        self.sample, self.size = sample, size

    def __getitem__(self, index: int) -> Any:
        return self.sample


def calls_without_workers() -> None:
    batches, files = iter(loader(Constant("x", 101), num_workers=0)), []
    next(batches)  # torch imports modules for its first batch, and our finder is asked of each
    sys.setprofile(lambda frame, event, arg: files.append(frame.f_code.co_filename))
    for _ in range(100):
        next(batches)
    sys.setprofile(None)
    package = os.path.dirname(os.path.dirname(parts.__file__)) + os.sep
    say("value", sum(file.startswith(package) and file != parts.__file__ for file in files))


def _start_to_start(run_pass: Any, passes: int) -> None:
    run_pass()
    run_pass()
    start = now()
    for _ in range(passes):
        run_pass()
    say("value", (now() - start) / passes)


def short_epoch() -> None:
    heap = bytearray(b"x") * (2 << 30)
    batches = loader(Samples(16), batch_size=2, num_workers=4)
    _start_to_start(lambda: list(batches), 5)
    del heap


def _takes_20_ms(index: int) -> None:
    time.sleep(0.02)


def cut_short() -> None:
    batches = loader(Samples(work=_takes_20_ms), batch_size=32, num_workers=4)
    list(loader(Samples(1)))
    start = now()
    for _ in range(2):
        list(zip(range(4), batches))
    say("value", (now() - start) / 2)


def _hold(workers: int, work: str) -> Any:
    batches = iter(loader(Samples(work=getattr(parts, work)), num_workers=workers))
    parts.wait_for()
    return batches


def wait_at_break(workers: int, work: str) -> None:
    os.environ["TORCHFIX_GRACE_SECONDS"] = "5"  # By default, stuck workers get stock's time.
    batches = _hold(workers, work)
    say("dropping", time.monotonic())
    start = now()
    del batches
    say("value", now() - start)
    time.sleep(600)


def interrupted(workers: int, work: str) -> None:
    for _ in loader(Samples(work=getattr(parts, work)), num_workers=workers):
        pass


def start(workers: int) -> None:
    list(loader(Samples(1)))
    time.sleep(0.1)
    begin = now()
    batches = iter(loader(Samples(), num_workers=workers))
    for _ in range(workers):
        next(batches)
    say("value", now() - begin)


def _shift_collector() -> List[List[None]]:
    """Jobs are forks of one process, so all would be equally near a pass of the collector. A pass
    that falls inside a new worker copies pages, and would then be in every round or in none."""
    young, middle, _ = gc.get_threshold()
    return [[] for _ in range(random.SystemRandom().randrange(young * (middle + 2)))]


def first_batch(workers: int) -> None:
    _kept = _shift_collector()
    list(loader(Samples(1)))
    times = []
    for _ in range(5):
        begin = now()
        batches = iter(loader(Samples(), num_workers=workers, worker_init_fn=None))
        next(batches)
        times.append(now() - begin)
        del batches
    say("value", statistics.median(times))


class Paths(Samples):
    def __init__(self, size: int) -> None:
        self.paths, self.size = [f"/data/train/{number:08}.jpeg" for number in range(size)], size

    def __getitem__(self, index: int) -> Any:
        return len(self.paths[index])


def each_gives_a_batch(method: str, paths: int, passes: int) -> None:
    """The first pass is not timed: it starts the resource tracker, and the fork server, which
    imports this module and so torch."""
    multiprocessing.set_start_method(method, force=True)
    dataset, times = Paths(paths), []
    for workers in (1, *[4] * passes):
        begin = now()
        batches = iter(loader(dataset, num_workers=workers, worker_init_fn=None))
        for _ in range(workers):
            next(batches)
        times.append(now() - begin)
        del batches
    say("value", statistics.median(times[1:]))


def spawn_peak() -> None:
    """How far the main process's memory rises while 4 workers get a dataset of 2 GB."""
    multiprocessing.set_start_method("spawn", force=True)
    dataset = Paths(2_000_000)
    dataset.rows = numpy.ones(1 << 28)
    before = _resident_bytes()
    next(iter(loader(dataset, num_workers=4)))
    say("value", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - before)


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd")) - 1


def loader_descriptors() -> None:
    list(loader(Samples(1)))
    time.sleep(0.2)
    before = _open_descriptors()
    batches = iter(loader(Constant("x", 100), num_workers=8))
    next(batches)
    say("value", _open_descriptors() - before)


def _proportional_bytes(pids: List[int]) -> int:
    total = 0
    for pid in pids:
        with open(f"/proc/{pid}/smaps_rollup") as file:
            total += sum(int(line.split()[1]) << 10 for line in file if line.startswith("Pss_Anon"))
    return total


def _shared_bytes() -> int:
    """The machine's, once that stands still."""
    sizes = [-1 << 30, -2 << 30]
    while abs(sizes[-1] - sizes[-2]) > 1 << 20:
        time.sleep(0.7)
        with open("/proc/meminfo") as file:
            sizes += [int(line.split()[1]) << 10 for line in file if line.startswith("Shmem:")]
    return sizes[-1]


def _job_bytes(batches: Any, count: int) -> int:
    """Private and shared, with one batch in hand and the workers as far ahead as they may be."""
    batch = deque(islice(batches, count), maxlen=1)
    shared, pids = _shared_bytes(), [os.getpid(), *(worker.pid for worker in _workers(batches))]
    assert batch
    return shared + _proportional_bytes(pids)


def long_epoch_memory() -> None:
    batches = iter(loader(Made(pair), batch_size=4))
    usual = _job_bytes(batches, 600)
    say("value", _job_bytes(batches, 5400) - usual)


def _workers(batches: Any) -> List[Any]:
    return list(getattr(batches, "_workers", None) or batches.workers)


def _private_bytes(pid: int) -> int:
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return sum(int(line.split()[1]) << 10 for line in file if line.startswith("Private_Dirty"))


def _settled_workers(batches: Any) -> List[int]:
    for _ in range(200):
        next(batches)
    time.sleep(0.2)
    return [worker.pid for worker in _workers(batches)]


def worker_memory() -> None:
    _kept = _shift_collector()
    batches = iter(loader(Samples(), num_workers=4))
    say("value", statistics.mean(map(_private_bytes, _settled_workers(batches))))


class Annotated(Samples):
    """2 million objects, and a loader that keeps enough of its own to start full collections."""

    def __init__(self) -> None:
        self.records, self.size = [[number] for number in range(2_000_000)], 2_000_000
        self.cache: List[Any] = []

    def __getitem__(self, index: int) -> Any:
        self.cache = [[] for _ in range(12_000)] + self.cache[:24_000]
        return self.records[index][0]


def worker_memory_with_objects() -> None:
    batches = iter(loader(Annotated()))
    say("value", statistics.mean(map(_private_bytes, _settled_workers(batches))))


class Read(Annotated):
    """The same, and each sample reads a part of them. Nothing that torchfix does can help here."""

    def __getitem__(self, index: int) -> Any:
        start = index // 2 % 10 * 200_000
        return sum(record[0] for record in self.records[start : start + 200_000])


def worker_memory_with_read_objects() -> None:
    batches = iter(loader(Read()))
    say("value", statistics.mean(map(_private_bytes, _settled_workers(batches))))


def _computes(samples: Any) -> None:
    """20 ms of this thread's CPU time. A count of steps would vary by a quarter with the host."""
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        sum(number * number for number in range(500))


def profiled() -> None:
    """The time of a batch while all cores are busy. Unless this is stock, `profile` is watching."""
    # The batches are empty, or what torchfix saves on tensors would hide the cost.
    batches = iter(loader(range(10**6), num_workers=os.cpu_count(), collate_fn=_computes))
    deque(islice(batches, 20), 0)
    command = [sys.executable, "-m", "_torchfix_entry", "profile", str(os.getpid())]
    is_stock = os.environ["TORCHFIX_DISABLE"]
    start, count = now(), 0
    with subprocess.Popen(
        ["sleep", "10"] if is_stock else command, stdout=subprocess.PIPE
    ) as other:
        while other.poll() is None:
            next(batches)
            count += 1
        assert not other.returncode
    say("value", (now() - start) / count)


def _resident_bytes() -> int:
    time.sleep(0.2)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth_over_loaders() -> None:
    gc.disable()
    sizes = []
    for count in (100, 1000):
        for _ in range(count):
            next(iter(loader(Constant("x", 9), num_workers=1, worker_init_fn=None)))
        sizes.append(_resident_bytes())
    say("value", sizes[1] - sizes[0])


def growth_over_batches() -> None:
    batches, sizes = iter(loader(Constant("x", 10**6))), []
    for count in (2000, 100_000):
        for _ in range(count):
            next(batches)
        sizes.append(_resident_bytes())
    say("value", sizes[1] - sizes[0])


def idle_wake_ups(seconds: float) -> None:
    def switches() -> int:
        total = 0
        for pid in pids:
            for task in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{task}/status") as file:
                    total += sum(int(x.split()[1]) for x in file if x.startswith("voluntary_"))
        return total

    batches = iter(loader(Samples()))
    pids = [os.getpid(), *_settled_workers(batches)]
    time.sleep(2)
    before = switches()
    signal.sigtimedwait([signal.SIGUSR1], seconds)
    say("value", (switches() - before - 1) * 60 / seconds)
