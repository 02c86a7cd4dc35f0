"""From the counts of `sampling` to the facts that `advice` goes by."""

import os
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Dict, List, Tuple

from .._base import processes
from .._reports.facts import Stack
from .advice import Cpu, Facts, HotLine
from .sampling import Loader, Sample, Worker

if TYPE_CHECKING:
    import typing

_Frame = Tuple[str, int, str]
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d|^<frozen ")
_TORCH_OR_PYTHON = re.compile(r"-packages/torch/|/lib(64)?/python\d(?!.*-packages/)|^<frozen ")


def facts(loader: Loader, seconds: float) -> Facts:
    batches, waited = loader.latest[0] - loader.first[0], loader.latest[1] - loader.first[1]
    workers = loader.shown_workers()
    # A worker's own threads and subprocesses may compute while the thread that we see sleeps.
    wanted = max(loader.runnable, loader.computed)
    return Facts(
        seconds=seconds,
        waiting=min(1, max(0, waited / seconds)) if seconds else 0,
        batches=batches,
        workers=loader.header.workers,
        epochs=loader.epochs,
        causes=_shares(loader.causes),
        activities=_shares(loader.activities),
        computing=min(1, wanted / loader.busy) if loader.busy else None,
        queueing=1 - loader.computed / wanted if wanted > loader.busy / 2 else 0,
        main_computing=loader.main_computes / (loader.causes["main process"] or 1),
        cpu=_cpu(loader, workers) if loader.starved else Cpu(),
        hot_lines=hot_lines(without_bias(loader.samples)),
        copied=_mean([_copied(each) for each in workers]),
        kept=_mean([steady_growth(each.sizes) for each in workers]),
        copied_in_all=_mean(
            [
                each.memory.copied_since_fork(each.status.inherited)
                for each in workers
                if each.memory
            ]
        ),
    )


def _mean(values: List[int]) -> float:
    return sum(values) / (len(values) or 1)


def _shares(counts: "typing.Counter[str]") -> Dict[str, float]:
    return {name: count / sum(counts.values()) for name, count in counts.items()}


def _cpu(loader: Loader, workers: List[Worker]) -> Cpu:
    """Another rank counts as far as it runs on the cores that these workers may use."""
    ours = frozenset(core for worker in workers for core in worker.cores)
    use = loader.starved_use.items()
    used = sum(seconds * len(cores & ours) / len(cores) for cores, seconds in use if cores)
    allowed = min(len(ours), cpu_quota(loader.header.pid))
    rates = used / loader.starved, loader.starved_computed / loader.starved
    return Cpu(allowed, os.cpu_count() or 0, *rates)


def cpu_quota(pid: int) -> float:
    """The cores' worth of time that its cgroups allow, as by Docker's --cpus or in Kubernetes."""
    quotas = [float("inf")]
    for folder in processes.cgroups(pid, "cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2, or version 1
        words = " ".join(processes.read(f"{folder}/{name}") for name in names).split()
        if len(words) == 2 and words[0].isdecimal():  # With no limit, that is "max" or -1.
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def without_bias(samples: "typing.Counter[Sample]") -> Dict[Stack, float]:
    """On a busy machine, a worker's helper often gets a core only when the loading thread goes to
    sleep. Its sample is then late, and shows a line that waits in the place of one that computes.

    So a late sample's weight goes to the prompt ones that were asked for in the same state. The
    exception is one that was asked for while the worker ran, and shows no line that is known to
    wait. That is how a native call that holds the GIL looks, and it is never prompt.
    """
    waiting = {each.stack[-1] for each in samples if each.is_prompt and not each.was_running}
    weights: Dict[Stack, float] = defaultdict(float)
    for was_running in (False, True):
        group = {each: n for each, n in samples.items() if each.was_running == was_running}
        prompt = sum(n for each, n in group.items() if each.is_prompt)
        late = {each for each in group if prompt and not each.is_prompt}
        moved = {each for each in late if not was_running or each.stack[-1] in waiting}
        extra = sum(group[each] for each in moved) / (prompt or 1)
        for each in group.keys() - moved:
            weights[each.stack] += group[each] * (1 + extra * each.is_prompt)
    return weights


def hot_lines(stacks: Dict[Stack, float]) -> List[HotLine]:
    """A sample counts for its innermost line of the program's own, which the user can change. If
    it has none, it counts for a library's line, and only then for one of torch's or Python's."""
    callees: Dict[_Frame, Dict[_Frame, float]] = defaultdict(lambda: defaultdict(float))
    for stack, count in stacks.items():
        line = min(reversed(stack), key=lambda frame: _foreignness(frame[0]))
        callees[line][stack[-1]] += count
    found: List[HotLine] = []
    for (file, number, function), counts in callees.items():
        callee = max(counts, key=counts.__getitem__)
        module = "/".join(callee[0].split("/")[-2:])
        found.append(
            {
                "file": file,
                "line": number,
                "function": function,
                "share": round(sum(counts.values()) / sum(stacks.values()), 3),
                "calls": None if callee == (file, number, function) else f"{callee[2]} in {module}",
            }
        )
    return sorted(found, key=lambda each: -each["share"])[:10]


def _foreignness(file: str) -> int:
    return bool(_LIBRARY.search(file)) + bool(_TORCH_OR_PYTHON.search(file))


def _copied(worker: Worker) -> int:
    if worker.memory is None or worker.first_memory is None:
        return 0
    return worker.memory.copied_since(worker.first_memory[1])


def steady_growth(sizes: List[int]) -> int:
    """A worker's size goes up and down with each batch. So we take the floor of each quarter of the
    time, and each must be well above the one before. The last must be above all of the first."""
    if len(sizes) < 16:
        return 0
    quarters = [sizes[n * len(sizes) // 4 : (n + 1) * len(sizes) // 4] for n in range(4)]
    floors = [min(each) for each in quarters]
    rises = [later - earlier for earlier, later in zip(floors, floors[1:])]
    is_steady = min(rises) > sum(rises) / 10 and floors[-1] > max(quarters[0])
    return min(quarters[-1][-4:]) - floors[0] if is_steady else 0
