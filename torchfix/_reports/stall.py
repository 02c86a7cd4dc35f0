"""The texts about workers that are stuck: who, where, and what to do about it."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from .._base.naming import name_batch
from .._channel import status
from . import stacks
from .facts import Owed, Stack, Worker

_GROUPS = 4  # A report shows this many groups of workers that have the same stack.
_LINES = 8  # It names this many workers that are slow to stop.
SYSTEM_STATES = {
    "S": "asleep",
    "D": "asleep in the kernel, likely on a disk or a network file system",
    "T": "stopped by a signal",
    "t": "stopped by a debugger",
}


class Report(NamedTuple):
    lines: List[str]
    culprit: Optional[Worker] = None


def describe(
    workers: Sequence[Worker], owed: Sequence[Owed], is_stopping: bool, method: str, limit: str
) -> Report:
    """It has no lines if a debugger is the cause. `owed` is in order, and `limit` names the setting
    that has brought this report on, if there is one."""
    culprit, first_line = _culprit(workers, owed, is_stopping)
    if stacks.in_debugger(culprit.stack) or culprit.system_state == "t":
        return Report([])
    lines = [first_line]
    groups: Dict[Tuple[str, Stack], List[Worker]] = {}
    for worker in sorted(workers, key=lambda worker: worker is not culprit):
        groups.setdefault((_activity(worker), worker.stack), []).append(worker)
    for (activity, stack), members in list(groups.items())[:_GROUPS]:
        lines.append(f"  {_subject(members)} {activity}{':' if stack else '.'}")
        lines += stacks.render(stack, limit=8 if members[0] is culprit else 2)
    others = [worker for members in list(groups.values())[_GROUPS:] for worker in members]
    if others:
        lines.append(f"  {_subject(others)} elsewhere.")
    return Report([*lines, *_advice(culprit, method, limit)], culprit)


def _culprit(
    workers: Sequence[Worker], owed: Sequence[Owed], is_stopping: bool
) -> Tuple[Worker, str]:
    busy = [worker for worker in workers if worker.state != status.IDLE]
    if not is_stopping:
        # Busy workers come first. One whose iterable has ended is idle, and owes tasks for ever.
        for suspects in ([each for each in busy if each.is_deadlocked], busy, workers):
            for task, worker in ((t, w) for t in owed for w in suspects if w.number == t.worker):
                text = f"  {worker.name} owes {name_batch(task.batch, task.indices)}."
                is_loading = worker.state == status.LOADING
                return worker, f"{text} It is loading {worker.in_hand}." if is_loading else text
    worker = (busy or workers)[0]
    return worker, f"  {worker.name} has yet to {'exit' if is_stopping else 'begin the epoch'}."


def _activity(worker: Worker) -> str:
    if worker.state == status.IDLE and worker.system_state in ("S", "R", ""):
        return "idle"
    activity = (
        "using the CPU" if worker.uses_cpu else SYSTEM_STATES.get(worker.system_state, "busy")
    )
    return f"still starting, {activity}" if worker.state < status.INITIALIZING else activity


def _subject(workers: Sequence[Worker]) -> str:
    if len(workers) == 1:
        return f"{workers[0].name} is"
    runs: List[List[int]] = []
    for number in sorted(worker.number for worker in workers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return f"Workers {', '.join(str(a) if a == b else f'{a}-{b}' for a, b in runs)} are"


def _advice(culprit: Worker, method: str, limit: str) -> List[str]:
    if _activity(culprit) == "idle":
        return [
            "  Likely cause: the batch is loaded, and is still being pickled. Look at its "
            "`__reduce__` or `__getstate__`."
        ]
    if culprit.is_deadlocked:
        return [_deadlock(method)]
    return [f"  If loading is just this slow, raise {limit}."] if limit else []


def stop_advice(cut_short: Sequence[Worker], method: str) -> str:
    """No grace is long enough for a worker that is deadlocked."""
    if any(worker.is_deadlocked for worker in cut_short):
        return _deadlock(method)
    return "  To let such work finish, raise TORCHFIX_GRACE_SECONDS."


def _deadlock(method: str) -> str:
    if method == "fork":
        return (
            "  Likely cause: it waits for a lock that it inherited locked, or for a thread that "
            "the fork left behind. Set TORCHFIX_START_METHOD=spawn to start workers without fork."
        )
    return "  Likely cause: a deadlock. Each of its threads waits for a lock."


def doing(worker: Worker) -> str:
    """For a worker that has been asked to stop, and has not."""
    if worker.state == status.LOADING:
        return f"{worker.name}: loading {worker.in_hand}."
    where = "set-up" if worker.state <= status.INITIALIZING else "clean-up or its exit hooks"
    return f"{worker.name}: in its {where}."


def list_workers(workers: Sequence[Tuple[str, Stack]]) -> List[str]:
    groups: Dict[Stack, List[str]] = {}
    for text, stack in workers[:_LINES]:
        groups.setdefault(stack, []).append(f"  {text}")
    lines = [line for stack, texts in groups.items() for line in texts + stacks.render(stack, 4)]
    return lines + [f"  And {len(workers) - _LINES} more."] * (len(workers) > _LINES)
