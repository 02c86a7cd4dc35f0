"""What `profile` concludes about a loader. Each step names the measurement that supports it."""

import math
from typing import Dict, List, NamedTuple, Optional, Sequence

from .._base.protocols import TypedDict
from .._reports import texts

KEEPS_UP = 0.1  # A loop that waits for less than this share of the time has little to gain.
_GROWTH = 4 << 20  # The allocator's own ups and downs, and a new worker's warm-up, stay below this.


class HotLine(TypedDict):
    file: str
    line: int
    function: str
    share: float
    calls: Optional[str]  # the library's function that it was most often in


class Cpu(NamedTuple):
    """In cores, while the loop waited for busy workers."""

    allowed: float = 0
    on_machine: int = 0
    used_by_job: float = 0
    used_by_workers: float = 0


class Facts(NamedTuple):
    seconds: float
    waiting: float  # the loop's share of that time
    batches: int
    workers: int
    epochs: int = 1  # how many sets of workers were seen
    causes: Dict[str, float] = {}  # shares of the waiting, by `sampling.cause_of_wait`
    activities: Dict[str, float] = {}  # shares of the workers' time, by `sampling.activity`
    computing: Optional[float] = None  # the share of their busy time in which they wanted a core
    queueing: float = 0  # the share of that in which they did not get one
    main_computing: float = 0  # as `computing`, while the main process was the cause
    cpu: Cpu = Cpu()
    hot_lines: Sequence[HotLine] = ()
    copied: float = 0  # for the average worker, the bytes that it has copied on reading
    kept: float = 0  # and those by which its own memory has grown steadily
    copied_in_all: float = 0  # as `copied`, but since its start

    @property
    def batches_per_second(self) -> float:
        return self.batches / (self.seconds or 1)

    @property
    def cause(self) -> Optional[str]:
        is_slow = self.waiting >= KEEPS_UP
        return max(self.causes, key=self.causes.__getitem__, default="") if is_slow else None


def percent(share: float) -> str:
    return f"{100 * share:.0f} %"


def verdict(facts: Facts, name: str) -> str:
    if facts.cause is not None:
        return f"The loop waits for the loader of {name} {percent(facts.waiting)} of the time."
    if not facts.batches:
        return f"The loader of {name} gave no batch, and the loop did not wait for it."
    return f"The loader of {name} keeps up: the loop waits {percent(facts.waiting)} of the time."


def bound_by(facts: Facts) -> Optional[str]:
    if facts.cause is None:
        return None
    if facts.cause == "main process":
        return "cpu" if facts.main_computing >= 0.5 else "io"
    waits_for_input = facts.computing is not None and facts.computing < 0.5
    return "io" if waits_for_input and facts.cause != "pinning" else "cpu"


def steps(facts: Facts) -> List[str]:
    """Two at most. Memory that grows ends the run in the end, so it always gets one of them."""
    for_memory = _for_memory(facts)
    return _for_speed(facts)[: 2 - len(for_memory)] + for_memory


def _for_speed(facts: Facts) -> List[str]:
    if facts.cause is None:
        return []
    if not facts.batches:
        return [
            f"No batch came in {facts.seconds:.1f} s. If the loader hangs, `torchfix-dataloader "
            "inspect` shows where. If it is just this slow, watch it for longer, with --seconds."
        ]
    major = sorted((each for each in facts.causes.items() if each[1] >= 0.25), key=lambda x: -x[1])
    return [step for cause, share in major for step in _for_cause(cause, percent(share), facts)]


def _for_cause(cause: str, share: str, facts: Facts) -> List[str]:
    if cause == "loading":
        return [_more_capacity(facts), *_less_work(facts)]
    # A single start may be that of workers which are persistent already.
    if cause == "hand-over" or (cause == "restart" and facts.epochs < 2):
        return []
    text = {
        "restart": "Keep the workers from one epoch to the next: make the loader once, with "
        "persistent_workers=True (torch 1.7 or later), or make each epoch longer. {} of the wait "
        "is for workers to start and stop.",
        "first batch": "Make each epoch longer, as with a sampler that repeats the data. {} of the "
        "wait is for an epoch's first batch, which nothing loads ahead of time.",
        "main process": "Look at the sampler, and at batches that are tiny or hold many Python "
        "objects. {} of the wait is the main process's own work in sampling and unpickling, so "
        "more workers will not help.",
        "pinning": "Make batches smaller, as with uint8 images that are converted on the GPU, or "
        "try pin_memory=False. {} of the wait is for the one thread that pins them.",
        "slow batch": "Raise prefetch_factor (torch 1.7 or later), or set in_order=False (2.6). "
        "{} of the wait is for one slow batch, while other workers have later ones ready.",
        "no work": "Give each worker an equal share: more shards for a stream, or more batches in "
        "an epoch. For {} of the wait, some workers have nothing left to load.",
    }[cause]
    return [text.format(share)]


def _more_capacity(facts: Facts) -> str:
    cpu, workers = facts.cpu, facts.workers
    # With this many, loading would take as long as the loop's own work. Storage may not keep up
    # with a great many more readers, so we go by steps of four.
    enough = math.ceil(workers / max(1 - facts.waiting, 0.25))
    is_queueing = facts.queueing > 0.3  # Other programs may have the cores that this one leaves.
    spare = 0 if is_queueing else cpu.allowed - cpu.used_by_job
    affordable = workers + round(spare / max(cpu.used_by_workers / workers, 0.01))
    use = f"the job uses {cpu.used_by_job:.1f} cores, of {cpu.allowed:.3g} that it may use"
    if affordable > workers:
        reason = "mostly wait for input" if bound_by(facts) == "io" else "are all busy"
        return f"Try num_workers={min(enough, affordable)}. The workers {reason}, and {use}."
    text = f"Give the job more cores, not more workers. The workers are all busy, and {use}."
    if cpu.on_machine > cpu.allowed:
        text += f" The machine has {cpu.on_machine}."
    if is_queueing:
        text += f" The workers wait for a core {percent(facts.queueing)} of the time."
    return text


def _less_work(facts: Facts) -> List[str]:
    busy = 1 - facts.activities.get("idle", 0) or 1
    sending, collating = (facts.activities.get(name, 0) / busy for name in ("sending", "collating"))
    if sending >= 0.4:
        return [
            "Return tensors or arrays in place of many Python objects. Pickling and sending "
            f"batches takes {percent(sending)} of the workers' time."
        ]
    if collating >= 0.4:
        return [f"Speed up collate_fn. It takes {percent(collating)} of the workers' time."]
    return [
        f"Speed up line {hot['line']}, in {hot['function']}"
        f"{', as with faster storage or a local copy' if bound_by(facts) == 'io' else ''}. "
        f"It takes {percent(hot['share'])} of the workers' time."
        for hot in facts.hot_lines[:1]
        if hot["share"] >= 0.3
    ]


def _for_memory(facts: Facts) -> List[str]:
    if max(facts.copied, facts.kept) < _GROWTH:
        # An only worker is also left with each page that the main process has since rewritten.
        if facts.workers == 1 or facts.copied_in_all < 2 * texts.MANY_COPIES:
            return []
        return [
            f"{texts.COPY_ON_READ_CURE} Each worker has already copied "
            f"{texts.in_mib(facts.copied_in_all)} of the main process's memory, which is what "
            "reading such objects does."
        ]
    if facts.copied >= facts.kept:
        return [
            f"{texts.COPY_ON_READ_CURE} Each worker has copied {texts.in_mib(facts.copied)} of the "
            "main process's memory while it was watched, which is what reading such objects does."
        ]
    return [
        "Look for a cache or a list in the dataset that only grows. Each worker has taken "
        f"{texts.in_mib(facts.kept)} of new memory while it was watched, and has kept it."
    ]
