"""Take facts from a live group: for a report, and as data for `status()` and `inspect`.

Runs on the supervisor, or on any thread of the program's. It only reads the group.
"""

import shutil
import time
from contextlib import suppress
from functools import partial
from typing import Dict, List, Optional, Sequence, Tuple

from .._base import clock, files, frames, processes, settings, stacks, system
from .._base.protocols import TypedDict
from .._channel.status import ASK_STACK, STATE_NAMES, State
from .._group.deferral import deferral
from .._group.group import Call, Totals, WorkerGroup, WorkerHandle, all_totals
from .._group.lifecycle import Phase
from . import facts, log, probes, texts
from .facts import Outstanding, Stack, Worker
from .texts import Evidence


def worker(group: WorkerGroup, handle: WorkerHandle) -> Worker:
    status = handle.status.copy()  # It may go on to another batch while we look.
    entry = group.traffic.outstanding.get(status.batch)
    indices = _indices(group, entry[1]) if entry and status.state == State.LOADING else None
    in_hand = status.state, status.batch, status.position, indices
    return Worker(handle.number, handle.pid, *in_hand, group.locate)


def outstanding(group: WorkerGroup) -> List[Outstanding]:
    entries = sorted(dict(group.traffic.outstanding).items())
    return [Outstanding(batch, number, _indices(group, task)) for batch, (number, task) in entries]


def _indices(group: WorkerGroup, task: object) -> List[object]:
    return facts.listed(group.config.layout.messages.indices(task))


def evidence(group: WorkerGroup, dead: WorkerHandle) -> Evidence:
    usage = None
    with suppress(OSError):
        usage = shutil.disk_usage(system.SHARED_MEMORY)
    kills, config = (group.oom_kills, processes.oom_kills()), group.config
    evidence = Evidence(config.method, config.is_method_by_setting, dump_of(dead), kills, usage)
    return evidence._replace(
        others=_memory_of_others(group, dead) if evidence.has_oom_kill else (),
        batches_need_mount=not group.transfer.has_segments or bool(files.why_no_memory_file()),
    )


def _memory_of_others(group: WorkerGroup, dead: WorkerHandle) -> List[Tuple[int, int]]:
    """The dead worker's memory has gone with it, but the others have done the same work. A few
    stand for all, because the error waits for this."""
    others = [each for each in group.live_workers() if each is not dead][:4]
    found = ((probes.memory_of(each.pid), each.status.inherited) for each in others)
    return [(now.private, now.copied_since_fork(size)) for now, size in found if now]


def stuck_workers(group: WorkerGroup, patience: float) -> List[Worker]:
    """Every live worker, with what the kernel says of it and its stack unless it is idle."""
    live = group.live_workers()
    ticks = [processes.cpu_ticks(handle.pid) for handle in live]
    deadlocked = [each for each in live if probes.is_deadlocked(each.pid, each.status.helper)]
    time.sleep(0.05)  # That is five ticks of the kernel's clock, of which a busy worker gets two.
    # The kernel is asked first, because asking for a stack wakes the worker.
    workers = []
    for handle, before in zip(live, ticks):
        state, has_run = processes.state(handle.pid), processes.cpu_ticks(handle.pid) > before + 1
        workers.append(
            worker(group, handle)._replace(
                system_state=state,
                uses_cpu=state == "R" or has_run,
                is_deadlocked=handle in deadlocked
                and probes.is_deadlocked(handle.pid, handle.status.helper),
            )
        )
    found = busy_stacks(live, patience)
    return [each._replace(stack=found.get(each.pid, ())) for each in workers]


def has_deadlock(group: WorkerGroup) -> bool:
    """Whether a worker is certain to wait for ever."""
    busy = (each for each in group.live_workers() if each.status.state != State.IDLE)
    # A spawned worker waits on a lock for its helper to begin, and that is not among the threads
    # that we look at. On a busy machine, that moment would pass for a deadlock.
    return any(
        probes.is_surely_deadlocked(each.pid, each.status.helper)
        and each.status.state != State.PROTECTED
        for each in busy
    )


def busy_stacks(handles: Sequence[WorkerHandle], patience: float) -> Dict[int, Stack]:
    can_answer = (handle for handle in handles if handle.status.state >= State.INITIALIZING)
    busy = [_subject(handle) for handle in can_answer if handle.status.state != State.IDLE]
    return probes.take_stacks(busy, patience)


def _subject(handle: WorkerHandle) -> probes.Subject:
    ask, read = partial(handle.ask, ASK_STACK), partial(dump_of, handle)
    return probes.Subject(handle.pid, handle.status.helper, ask, lambda: handle.status.dumps, read)


def dump_of(handle: WorkerHandle) -> str:
    return "" if handle.slot is None else handle.slot.read_dump()


def stack_of(thread: Optional[int]) -> Stack:
    """The stack of a thread of this process."""
    return tuple(entry for entry in stacks.snapshot(thread)[::-1] if not frames.is_ours(entry[0]))


def is_paused(call: Call) -> bool:
    """Whether the calling thread is in a signal handler of the program's, or in a debugger."""
    stack = stacks.snapshot(call.thread)
    is_in_handler = any(deferral.runs_handler(file, function) for file, _, function in stack)
    return is_in_handler or texts.in_debugger(stack)


# The loaders of this process, as data.


class WorkerState(facts.SampleKeys):
    id: int
    pid: int
    state: str


class LoaderTotals(TypedDict):
    id: Optional[int]
    kind: str
    dataset: Optional[str]
    batches: Optional[int]
    waited_seconds: Optional[float]


class Loader(LoaderTotals):
    on: bool
    reason: Optional[str]  # why it is not patched
    waiting_seconds: Optional[float]
    waiting_for_batch: Optional[int]
    workers: List[WorkerState]


_stock: Dict[Tuple[str, str], None] = {}  # each kind with its reason, in order


def note_stock(kind: str, reason: str) -> None:
    _stock[kind, reason], text = None, f"{kind} is not patched: {reason}."
    if settings.is_news(text):
        log.emit("stock", text)


def all_loaders(groups: Sequence[WorkerGroup]) -> List[Loader]:
    live = [_describe(group) for group in groups if group.lifecycle.phase is not Phase.STOPPED]
    return live + [_left_stock(kind, reason) for kind, reason in list(_stock)]


def loaders_totals() -> List[LoaderTotals]:
    return [_totals_of(each) for each in all_totals()]


def totals_as_data(
    number: int, kind: str, dataset: str, batches: int, waited: float
) -> LoaderTotals:
    return {
        "id": number,
        "kind": kind,
        "dataset": dataset,
        "batches": batches,
        "waited_seconds": round(waited, 3),
    }


def _left_stock(kind: str, reason: str) -> Loader:
    none: LoaderTotals = {
        "id": None,
        "kind": kind,
        "dataset": None,
        "batches": None,
        "waited_seconds": None,
    }
    return {**loader_as_data(none, 0, None, []), "on": False, "reason": reason}


def _totals_of(each: Totals) -> LoaderTotals:
    return totals_as_data(each.number, each.kind, each.dataset, each.batches, each.waited)


def _describe(group: WorkerGroup) -> Loader:
    workers, call = [worker(group, handle) for handle in group.live_workers()], group.call
    busy = {worker.number for worker in workers if worker.state != State.IDLE}
    due = sorted(dict(group.traffic.outstanding).items())
    # A worker whose iterable has ended is idle, and never answers the tasks that it has left.
    batches = [batch for batch, (number, _) in due if number in busy or not busy]
    awaited = batches[0] if batches and call and call.is_waiting else None
    return loader_as_data(_totals_of(group.totals), call.began_at if call else 0, awaited, workers)


def loader_as_data(
    total: LoaderTotals, since: float, batch: Optional[int], workers: Sequence[Worker]
) -> Loader:
    return {
        **total,
        "on": True,
        "reason": None,
        "waiting_seconds": round(clock.now() - since, 3) if since else None,
        "waiting_for_batch": batch,
        "workers": [worker_state(worker) for worker in workers],
    }


def worker_state(worker: Worker) -> WorkerState:
    state = STATE_NAMES[worker.state]
    return {"id": worker.number, "pid": worker.pid, "state": state, **worker.sample_keys}
