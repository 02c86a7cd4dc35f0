"""Watch a running job from outside, for `profile`.

Up to 25 times a second, at random instants, we look at each loader's status file and at the
kernel's counters. The job does nothing for that, and the GIL cannot bias it. In each look, one
worker of each loader is also asked for its stack.
"""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Callable, Dict, FrozenSet, List, NamedTuple, Optional, Tuple

from .._base import clock, processes
from .._channel import requests
from .._channel.status import COLLATING, PICKLING, File, Header, Rows, Slot, State, Status
from .._reports import probes
from .._reports.facts import Stack
from . import ranks

if TYPE_CHECKING:
    import typing

Cores = FrozenSet[int]
_INTERVAL = 0.03  # the mean time from one look to the next one's notice
_NOTICE = 0.007  # A worker's helper may need 5 ms to get the GIL, and so to read its notice.
# A profiled job may slow by 3 %. These parts of its cores go to looks and to reading its memory,
# which leaves room for our start and for the workers' answers, even on 2 cores.
_FOR_LOOKS, _FOR_MEMORY = 0.006, 0.002
_PROMPT = 0.0005  # A helper that has a core, and can get the GIL, takes its sample this soon.
_STACK_BYTES = 1 << 16  # 100 frames, with room to spare
BUSY = ("loading", "collating", "sending")


def activity(status: Status) -> str:
    if status.state < State.IDLE or status.stop:
        return "starting"  # Stopping counts too, as both are the price of an epoch's new workers.
    if not status.pid or status.state not in (State.LOADING, State.SENDING):
        return "idle"
    if status.state == State.SENDING or status.position == PICKLING:
        return "sending"
    return "collating" if status.position == COLLATING else "loading"


def cause_of_wait(header: Header, workers: List[Status]) -> str:
    """What a loop that is inside `next()` or `iter()` is waiting for at this instant."""
    doing = [activity(status) for status in workers]
    busy = [status.batch for status, each in zip(workers, doing) if each in BUSY]
    idle = [status.batch for status, each in zip(workers, doing) if each == "idle"]
    if "starting" in doing:
        return "restart"
    if not header.awaits_workers:
        return "main process"
    if header.is_pinning:
        return "pinning"
    if not busy:
        return "hand-over"  # A task or a batch is on its way.
    if min(busy) == 0:
        return "first batch"
    if len(busy) >= 3 * len(idle):
        return "loading"
    # Batches are handed out in order, so workers that are ahead get no task until a slow one is in.
    return "slow batch" if min(busy) < max(idle) else "no work"


class Sample(NamedTuple):
    stack: Stack
    was_running: bool  # as the kernel had it, when the worker was asked
    is_prompt: bool


class Process:
    """The kernel's view of one process."""

    def __init__(self, pid: int) -> None:
        self.pid, self.state = pid, ""
        self.cores: Cores = frozenset()
        self.used = 0.0  # the CPU seconds between the last two looks
        self._ticks = 0
        with suppress(OSError):
            self.cores = frozenset(os.sched_getaffinity(pid))

    def look(self, with_children: bool) -> None:
        fields = processes.stat(self.pid)
        ticks = sum(map(int, fields[11 : 15 if with_children else 13]))
        self.used = max(0, ticks - self._ticks) / os.sysconf("SC_CLK_TCK") if self.state else 0
        self.state, self._ticks = "".join(fields[:1]), ticks


class Worker(Process):
    def __init__(self, slot: Slot, status: Status, live_status: Status) -> None:
        super().__init__(status.pid)
        self.number, self.status = slot.number, status  # Those are as of the latest look.
        self.stack: Stack = ()
        self.tried_at = self.measured_at = 0.0
        self.memory: Optional[probes.Memory] = None
        # These two begin after its first batch. Until then it grows by what any worker needs.
        self.first_memory: Optional[Tuple[float, probes.Memory]] = None
        self.sizes: List[int] = []  # its anonymous bytes at each look
        self._slot, self._live_status = slot, live_status
        self._has_busy_threads = False
        self._pipe: Optional[File] = None
        self._answers: Optional[int] = None  # how many it had given when the open question came
        self._asked_at, self._was_running, self._weight = 0.0, False, 0

    @property
    def is_at_work(self) -> bool:
        return activity(self.status) != "idle" and not self.status.stop

    def look_at(self, status: Status) -> None:
        self.status = status
        if status.put and not status.stop:
            self.sizes.append(processes.anonymous_bytes(self.pid))
        self.look(with_children=True)  # It may run a decoder as a subprocess.

    def note_memory(self, found: Optional[probes.Memory]) -> None:
        self.tried_at = clock.now()
        own, total = processes.cpu_ticks(self.pid, self.pid), processes.cpu_ticks(self.pid)
        self._has_busy_threads = total - own > 2 + total / 4
        if found and self._live_status.pid == self.pid and not self._live_status.stop:
            self.memory, self.measured_at = found, self.tried_at
            if self._live_status.put and not self.first_memory:
                self.first_memory = self.measured_at, found

    def give_notice(self) -> None:
        if self._pipe is None and self.status.pipe:
            self._pipe = ranks.open_pipe(self.pid, self.status.pipe)
        # After a notice, threads that compute would pass the GIL around so often as to slow down.
        if self._pipe and self._answers is None and not self._has_busy_threads:
            ranks.send(self._pipe, requests.EXPECT_SAMPLE)

    def ask(self) -> None:
        """While native code holds the GIL there is no answer. When it comes, it is from the line
        that made that call, and stands for every question in between."""
        if self._pipe:
            self._weight += self.is_at_work
            if self._answers is None:
                self._was_running = self.state == "R"
                self._answers, self._asked_at = self._live_status.dumps, clock.now()
                ranks.send(self._pipe, requests.ASK_STACK)

    def collect(self, samples: "typing.Counter[Sample]") -> None:
        if self._answers not in (None, self._live_status.dumps):
            text, _, when = self._slot.read_dump(_STACK_BYTES).partition(
                requests.SAMPLED_AT.decode()
            )
            self.stack, is_prompt = probes.parse_stack(text), False
            with suppress(ValueError):  # It has no time if it has missed its notice.
                is_prompt = abs(float(when) - self._asked_at) < _PROMPT
            if self.stack and self._weight:
                samples[Sample(self.stack, self._was_running, is_prompt)] += self._weight
            self._answers, self._weight = None, 0

    def span(self) -> float:
        """The time over which its growth is known."""
        return self.measured_at - self.first_memory[0] if self.first_memory else 0


class Loader:
    """All that has been seen of one loader, over its epochs. Counters count looks."""

    def __init__(self, header: Header) -> None:
        self.header, self.epochs = header, 0  # Only an epoch with new workers counts.
        self.workers: Dict[int, Worker] = {}  # the live ones, by pid
        self.former: Dict[int, Worker] = {}  # by number, the one that was measured longest
        self.activities: "typing.Counter[str]" = Counter()
        self.causes: "typing.Counter[str]" = Counter()
        self.samples: "typing.Counter[Sample]" = Counter()
        self.main_computes = 0  # the looks at which the main process was the cause, and was running
        # The seconds for which workers were busy, were ready to run meanwhile, and did run.
        self.busy = self.runnable = self.computed = 0.0
        # The seconds for which the loop waited for loading, and the CPU time used meanwhile: by
        # these workers, and by the whole job on each set of cores.
        self.starved = self.starved_computed = 0.0
        self.starved_use: Dict[Cores, float] = {}
        self.first = self.latest = _totals(header)  # its batches, and the seconds of waiting
        self._turn: Optional[Worker] = None

    def give_notice(self) -> None:
        for worker in self.workers.values():
            worker.collect(self.samples)
        self._turn = random.choice(list(self.workers.values())) if self.workers else None
        if self._turn:
            self._turn.give_notice()

    def look(self, rows: Rows, seconds: float) -> None:
        copies: Dict[int, Status] = {}
        for slot, live_status in rows:
            status = live_status.copy()
            copies[status.pid] = status
            self.activities[activity(status)] += 1
            if status.pid and status.pid not in self.workers:
                self.workers[status.pid] = Worker(slot, status, live_status)
        for worker in list(self.workers.values()):
            if worker.pid not in copies:
                del self.workers[worker.pid]
                self.former[worker.number] = self._longest(worker)
                continue
            is_first = not worker.state  # Its CPU time is known only from the second look.
            worker.look_at(copies[worker.pid])
            if worker is self._turn:
                worker.ask()
            self.computed += worker.used
            if worker.is_at_work and not is_first:
                self.busy += seconds
                self.runnable += seconds * (worker.state == "R")

    def note_wait(self, cause: str, main: Process, seconds: float, use: Dict[Cores, float]) -> None:
        self.causes[cause] += 1
        self.main_computes += cause == "main process" and main.state == "R"
        if cause == "loading":
            self.starved += seconds
            self.starved_computed += sum(worker.used for worker in self.workers.values())
            for cores, used in use.items():
                self.starved_use[cores] = self.starved_use.get(cores, 0) + used

    def shown_workers(self) -> List[Worker]:
        """One for each number."""
        found = {**self.former, **{w.number: self._longest(w) for w in self.workers.values()}}
        return [worker for _, worker in sorted(found.items())]

    def _longest(self, worker: Worker) -> Worker:
        former = self.former.get(worker.number, worker)
        return max(worker, former, key=lambda each: (each.span(), bool(each.memory)))


def _totals(header: Header) -> Tuple[int, float]:
    """With the call that is under way."""
    waited, since = header.earlier_waited + header.waited, header.waiting_since
    return header.earlier_batches + header.batches, waited + (since and clock.now() - since)


class Rank(Process):
    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self.loaders: Dict[int, Loader] = {}  # by number
        self.seconds = 0.0  # from the first look that found a loader to the latest one that did
        self.waits: List[Tuple[Loader, str]] = []  # those under way at the latest look, with causes
        self._files: Dict[str, Tuple[Loader, Header, Rows]] = {}
        self._gap = 0.0  # the seconds since the latest look that found a loader

    @property
    def has_ended(self) -> bool:
        return self.state in ("", "Z", "X")

    def seen(self) -> List[Loader]:
        return [loader for _, loader in sorted(self.loaders.items())]

    def look_at_loaders(self, seconds: float) -> None:
        self.look(with_children=False)
        self.waits = []
        if self.state in ("T", "t"):  # Ctrl-Z is not the loader's fault.
            return
        self._gap += seconds if self.loaders else 0
        self._find_files()
        if self._files:
            self.seconds, self._gap = self.seconds + self._gap, 0
        # Of two iterators of one loader, the one that was used last has the right totals.
        for loader, header, rows in sorted(self._files.values(), key=lambda each: _totals(each[1])):
            loader.header, loader.latest = header, _totals(header)
            if header.waiting_since:
                workers = [status.copy() for _, status in rows]
                self.waits.append((loader, cause_of_wait(header, workers)))
        for loader in self.loaders.values():
            rows = [row for each, _, rows in self._files.values() if each is loader for row in rows]
            loader.look(rows, seconds)

    def _find_files(self) -> None:
        links: Dict[str, str] = {}
        with suppress(OSError):
            links = ranks.links_of(self.pid)
        self._files = {target: file for target, file in self._files.items() if target in links}
        new = {target: path for target, path in links.items() if target not in self._files}
        for target, (header, rows) in ranks.status_files(new).items():
            if header.pid == self.pid and header.names and rows:
                loader = self.loaders.setdefault(header.loader, Loader(header))
                loader.epochs += 1
                self._files[target] = loader, header, rows


def watch(pids: List[int], seconds: float, goes_on: Callable[[float], bool]) -> List[Rank]:
    """Watch until that time is over or the job has ended, while `goes_on(seconds so far)`."""
    job = [Rank(pid) for pid in pids]
    cores = len({core for rank in job for core in rank.cores}) or 1
    _look(job, 0)
    _measure(_workers(job))
    start = looked_at = measure_at = clock.now()
    cost = 0.001  # of a look, in CPU seconds; a small job's at first
    while looked_at - start < seconds and goes_on(looked_at - start):
        # A steady beat could fall in step with the job's own. A large job is looked at less often.
        time.sleep(random.uniform(0.5, 1.5) * min(max(_INTERVAL, cost / _FOR_LOOKS / cores), 0.5))
        before = time.process_time()
        for loader in _loaders(job):
            loader.give_notice()
        time.sleep(_NOTICE)
        interval, looked_at = clock.now() - looked_at, clock.now()
        _look(job, interval)
        # This is a running mean. Otherwise the look after a new worker's would always come late.
        cost += (time.process_time() - before - cost) / 8
        if all(rank.has_ended for rank in job):
            break
        # Workers may go at any time, and their memory cannot be read afterwards.
        if looked_at >= measure_at and _workers(job):
            before = time.process_time()
            _measure([min(_workers(job), key=lambda worker: worker.tried_at)])
            measure_at = looked_at + (time.process_time() - before) / _FOR_MEMORY / cores
    _measure(_workers(job))
    return job


def _look(job: List[Rank], seconds: float) -> None:
    for rank in job:
        rank.look_at_loaders(seconds)
    use: Dict[Cores, float] = {}
    for process in (*job, *_workers(job)):
        use[process.cores] = use.get(process.cores, 0) + process.used
    for rank in job:
        for loader, cause in rank.waits:
            loader.note_wait(cause, rank, seconds, use)


def _measure(workers: List[Worker]) -> None:
    found = ranks.memory_of(worker.pid for worker in workers)
    for worker in workers:
        worker.note_memory(found.get(worker.pid))


def _loaders(job: List[Rank]) -> List[Loader]:
    return [loader for rank in job for loader in rank.loaders.values()]


def _workers(job: List[Rank]) -> List[Worker]:
    return [worker for loader in _loaders(job) for worker in loader.workers.values()]
