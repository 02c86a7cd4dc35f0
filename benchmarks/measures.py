"""What the benchmark measures, and how each figure is taken from outside its job."""

import signal
import subprocess
import sys
import time
from typing import Any, Callable, Dict, List, NamedTuple, Optional

import batches
import jobs
import torch

from torchfix._doctor.harness import Failed, Job

LIMIT = 12.0  # seconds, after which a stop counts as endless
ENDLESS = float("inf")


class Measure(NamedTuple):
    name: str
    title: str
    take: Callable[[Any, Dict[str, str]], float]  # from a launcher and the side's environment
    rounds: int
    unit: str = "s"
    ratio: Optional[float] = None  # the target: at most this many times stock,
    extra: Optional[float] = None  # or at most this much more than stock,
    limit: Optional[float] = None  # or at most this much
    has_peer: bool = False  # whether SPDL runs it too


def _within_limit(wait: Callable[[], float]) -> float:
    try:
        return wait()
    except Failed as failure:
        if "within" not in str(failure):
            raise
        return ENDLESS


def _break(job: Job) -> float:
    job.allow()
    return _within_limit(lambda: float(job.wait_for("value", limit=LIMIT)))


def _until_gone(job: Job, start: float) -> float:
    endless = _within_limit(lambda: job.workers_gone(LIMIT)) == ENDLESS
    return ENDLESS if endless else time.monotonic() - start


def _stop(job: Job) -> float:
    job.allow()
    return _until_gone(job, float(job.wait_for("dropping")))


def _ctrl_c(job: Job) -> float:
    start = time.monotonic()  # first, because the woken job can keep us off the CPU
    job.signal_group(signal.SIGINT)
    return _until_gone(job, start)


def _job(function: Any, *args: Any) -> Any:
    def take(launch: Any, env: Dict[str, str]) -> float:
        with launch(function, *args, start_method="fork", **env) as job:
            while not job.said("value") and job.status is None:
                time.sleep(0.1)  # seldom, to leave the CPU to the job
            return float(job.wait_for("value"))

    return take


def _peak(*args: Any) -> Any:
    def take(launch: Any, env: Dict[str, str]) -> float:
        before = peak = batches.in_use()
        with launch(batches.epoch, *args, start_method="fork", **env) as job:
            while job.status is None:
                peak = max(peak, batches.in_use())
                time.sleep(0.002)
            job.finish()
        return peak - before

    return take


def _batch(name: str, title: str, ratio: float, condition: str = "") -> Measure:
    take, label = _job(batches.per_batch, name, condition), f"{name}-{condition}".strip("-")
    return Measure(label, title, take, 9, ratio=ratio, has_peer=not condition)


def _held(then: Callable[[Job], float], function: Any, workers: int, work: str) -> Any:
    def take(launch: Any, env: Dict[str, str]) -> float:
        with launch(function, workers, work, start_method="fork", **env) as job:
            job.wait_for("worker" if work == "quick" else "busy", workers)
            time.sleep(0.3)  # until every process sleeps
            return then(job)

    return take


def _imports(stock: str, patched: str) -> Any:
    def take(launch: Any, env: Dict[str, str]) -> float:
        statement = stock if env else patched
        script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    return take


def all_measures() -> List[Measure]:
    m, hold, native = Measure, jobs.wait_at_break, "blocked_in_native_code"
    objects, start = _job(jobs.worker_memory_with_objects), jobs.each_gives_a_batch
    read = _job(jobs.worker_memory_with_read_objects)
    found = [
        _batch("two", "A batch of 2 small tensors", 0.25),
        _batch("eight", "A tokenizer's 8 tensors", 0.16),
        _batch("many", "A detector's 96 tensors", 0.05),
        _batch("many", "The same, `ulimit -n 1024`", 0.05, "ulimit"),
        _batch("images", "32 images of 3 × 224 × 224", 0.33),
        _batch("images", "The same, 64 MB `/dev/shm`", 0.33, "shm"),
        _batch("stack", "The same, by `torch.stack`", 0.4),
        _batch("lists", "A list of 8 images of 5 to 7 MB", 0.33),
        _batch("arrays", "A list of 8 arrays of 3 MB", 0.25),
        _batch("crowd", "A list of 64 images of 0.6 MB", 1.0),
        _batch("bytes", "A batch of 8 MB of bytes", 1.0),
        _batch("strings", "A batch of one tiny string", 1.0),
        _batch("jpeg", "32 JPEG files, decoded and cropped", 1.0),
        m("first-2", "First batch, 2 workers", _job(jobs.first_batch, 2), 25, ratio=1.05),
        m("first-8", "First batch, 8 workers", _job(jobs.first_batch, 8), 15, ratio=1.05),
        m("spawn", "4 workers start by spawn", _job(start, "spawn", 100_000, 1), 7, ratio=0.65),
        m(
            "forkserver",
            "The same by forkserver",
            _job(start, "forkserver", 100_000, 9),
            9,
            ratio=1.05,
        ),
        m(
            "forkserver-small",
            "The same, 100 paths",
            _job(start, "forkserver", 100, 9),
            9,
            ratio=1.05,
        ),
        m("spawn-memory", "Main process's peak, 2 GB by spawn", _job(jobs.spawn_peak), 1, "B", 1.0),
        m("held", "Descriptors, 8 workers", _job(jobs.loader_descriptors), 1, "", limit=40),
        m("peak", "Peak memory, 256 images", _peak("fresh", 256, 0), 3, "B", 1.1),
        m("peak-slow", "The same, steps of 0.2 s", _peak("fresh", 256, 0.2), 3, "B", 1.1),
        m("peak-lists", "Peak memory, lists of 12 images", _peak("lists", 12, 0), 3, "B", 1.1),
        m("peak-lists-slow", "The same, steps of 0.1 s", _peak("lists", 12, 0.1), 3, "B", 1.1),
        m(
            "long",
            "Growth from 600 to 6,000 batches",
            _job(jobs.long_epoch_memory),
            1,
            "B",
            extra=2e6,
        ),
        m("calls", "Our calls, `num_workers=0`", _job(jobs.calls_without_workers), 1, "", limit=0),
        m("epoch", "A short epoch, 2 GB heap", _job(jobs.short_epoch), 11, ratio=1.05),
        m("cut", "A pass cut short by `break`", _job(jobs.cut_short), 3, ratio=0.7),
    ]
    if torch.cuda.is_available():
        title = "Batches of 32 images a second, pinned, to the GPU"
        found.append(m("images-device", title, _job(batches.to_device, "images"), 9, "/s"))
    for work, state, rounds in (("quick", "idle", 15), (native, "stuck", 3)):
        take = _held(_break, hold, 8, work)
        found.append(m(f"break-{state}", f"Wait at `break`, 8 {state}", take, rounds, ratio=1.0))
    for work, state, rounds, limit in (("blocked", "busy", 15, 0.05), (native, "stuck", 3, 0.5)):
        take, title = _held(_ctrl_c, jobs.interrupted, 8, work), f"Ctrl-C to no worker, 8 {state}"
        found.append(m(f"ctrl-c-{state}", title, take, rounds, limit=limit))
    alone, both = (
        _imports("pass", "import torchfix"),
        _imports("import torch", "import torchfix, torch"),
    )
    found += [
        m("import", "`import torchfix`", alone, 41, limit=0.002),
        m("import-torch", "`import torch`", both, 15, ratio=1.03),
        m("memory", "Memory of a worker", _job(jobs.worker_memory), 5, "B", extra=2e6),
        m("objects", "The same, 2 million objects that it never reads", objects, 3, "B", 1.0),
        m("objects-read", "The same, if it reads them", read, 3, "B"),
        m("profiled", "A batch while `profile` watches", _job(jobs.profiled), 5, ratio=1.03),
        m("loaders", "Growth over 1,000 loaders", _job(jobs.growth_over_loaders), 1, "B"),
        m("batches", "Growth over 100,000 batches", _job(jobs.growth_over_batches), 1, "B"),
        m("idle", "Wake-ups a minute, idle", _job(jobs.idle_wake_ups, 30), 1, "", extra=2),
    ]
    for n in (2, 16, 64):
        found += [
            m(f"start-{n}", f"Start {n} workers", _job(jobs.start, n), 5),
            m(f"stop-idle-{n}", f"Stop {n} idle", _held(_stop, hold, n, "quick"), 5),
            m(
                f"stop-busy-{n}",
                f"Stop {n} in endless samples",
                _held(_stop, hold, n, "blocked"),
                1,
            ),
        ]
    return found
