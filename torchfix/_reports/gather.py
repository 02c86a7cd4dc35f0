"""Take facts from a live group, without harming a worker."""

import shutil
import time
from contextlib import suppress
from functools import partial
from typing import Dict, List, Optional, Sequence, Tuple

from .._base import frames, naming, processes, system
from .._base.deferral import deferral
from .._channel import control, files, status
from .._group.group import Call, WorkerGroup
from .._group.handle import WorkerHandle
from . import dumps, locks, memory, stacks
from .death import Evidence
from .facts import Owed, Stack, Worker


def worker(group: WorkerGroup, handle: WorkerHandle) -> Worker:
    words = handle.status.copy()  # It may go on to another batch while we look.
    entry = group.traffic.owed.get(words.batch)
    indices = _indices(group, entry[1]) if entry and words.state == status.LOADING else None
    in_hand = words.state, words.batch, words.position, indices
    return Worker(handle.number, handle.pid, *in_hand, group.locate)


def owed(group: WorkerGroup) -> List[Owed]:
    entries = sorted(dict(group.traffic.owed).items())
    return [Owed(batch, number, _indices(group, task)) for batch, (number, task) in entries]


def _indices(group: WorkerGroup, task: object) -> List[object]:
    return naming.listed(group.config.layout.indices(task))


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
    found = ((memory.of(each.pid), each.status.inherited) for each in others)
    return [(now.private, now.copied_since_fork(size)) for now, size in found if now]


def stuck_workers(group: WorkerGroup, patience: float) -> List[Worker]:
    """Every live worker, with what the kernel says of it and its stack unless it is idle."""
    live = group.live_workers()
    ticks = [processes.cpu_ticks(handle.pid) for handle in live]
    deadlocked = [each for each in live if locks.is_deadlocked(each.pid, each.status.helper)]
    time.sleep(0.05)
    # The kernel is asked first, because asking for a stack wakes the worker.
    workers = []
    for handle, before in zip(live, ticks):
        state, has_run = processes.state(handle.pid), processes.cpu_ticks(handle.pid) > before + 1
        workers.append(
            worker(group, handle)._replace(
                system_state=state,
                uses_cpu=state == "R" or has_run,
                is_deadlocked=handle in deadlocked
                and locks.is_deadlocked(handle.pid, handle.status.helper),
            )
        )
    found = busy_stacks(live, patience)
    return [each._replace(stack=found.get(each.pid, ())) for each in workers]


def has_deadlock(group: WorkerGroup) -> bool:
    """Whether a worker is certain to wait for ever."""
    busy = (each for each in group.live_workers() if each.status.state != status.IDLE)
    # A spawned worker waits on a lock for its helper to begin, and that is not among the threads
    # that we look at. On a busy machine, that moment would pass for a deadlock.
    return any(
        locks.is_surely_deadlocked(each.pid, each.status.helper)
        and each.status.state != status.GUARDED
        for each in busy
    )


def busy_stacks(handles: Sequence[WorkerHandle], patience: float) -> Dict[int, Stack]:
    can_answer = (handle for handle in handles if handle.status.state >= status.INITIALIZING)
    busy = [_subject(handle) for handle in can_answer if handle.status.state != status.IDLE]
    return dumps.take(busy, patience)


def _subject(handle: WorkerHandle) -> dumps.Subject:
    ask, read = partial(handle.ask, control.ASK_STACK), partial(dump_of, handle)
    return dumps.Subject(handle.pid, handle.status.helper, ask, lambda: handle.status.dumps, read)


def dump_of(handle: WorkerHandle) -> str:
    return "" if handle.slot is None else handle.slot.read_dump()


def stack_of(thread: Optional[int]) -> Stack:
    """The stack of a thread of this process."""
    outermost_first = frames.snapshot(thread)[::-1]
    stack = ((code.co_filename, line, code.co_name) for code, line in outermost_first)
    return tuple(entry for entry in stack if not frames.is_ours(entry[0]))


def is_paused(call: Call) -> bool:
    """Whether the calling thread is in a signal handler of the program's, or in a debugger."""
    is_in_handler = any(deferral.runs_handler(frame) for frame, _ in frames.of_thread(call.thread))
    return is_in_handler or stacks.in_debugger(stack_of(call.thread))
