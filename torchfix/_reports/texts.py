"""The texts of the reports: who is stuck or dead, where, the likely cause, and what to do.

Runs anywhere. These are functions from facts to text, and touch no process.
"""

import linecache
import os
import sys
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from .._base import signals, stacks, system
from .._channel.status import Order, State
from . import probes
from .facts import Outstanding, Stack, Worker, name_batch

# Stacks.


def render_stack(stack: Stack, limit: int = 8, folder: str = "") -> List[str]:
    """`folder` is the working directory, if the stack is that of another program."""
    lines = [f"    ({len(stack) - limit} outer frames left out)"] if len(stack) > limit else []
    for file, line, function in stack[-limit:]:
        lines.append(f'    File "{file}", line {line}, in {function}')
        source = linecache.getline(os.path.join(folder, file), line).strip()
        if source:
            lines.append(f"      {source}")
    return lines


def in_debugger(stack: Sequence[stacks.Entry]) -> bool:
    for file, _, function in stack:
        name = os.path.basename(file)
        # Under a debugger every stack begins in it. These functions mean that it has stopped.
        if name in ("bdb.py", "pdb.py") and function in ("interaction", "trace_dispatch"):
            return True
        if "pydevd" in file and function.endswith("do_wait_suspend"):
            return True
    return False


# Workers that are stuck.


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


def stall_report(
    workers: Sequence[Worker],
    outstanding: Sequence[Outstanding],
    is_stopping: bool,
    method: str,
    limit: str,
) -> Report:
    """It has no lines if a debugger is the cause. `outstanding` is in order, and `limit` names the
    setting that has brought this report on, if there is one."""
    culprit, first_line = _culprit(workers, outstanding, is_stopping)
    if in_debugger(culprit.stack) or culprit.system_state == "t":
        return Report([])
    lines = [first_line]
    groups: Dict[Tuple[str, Stack], List[Worker]] = {}
    for worker in sorted(workers, key=lambda worker: worker is not culprit):
        groups.setdefault((_activity(worker), worker.stack), []).append(worker)
    for (activity, stack), members in list(groups.items())[:_GROUPS]:
        lines.append(f"  {_subject(members)} {activity}{':' if stack else '.'}")
        lines += render_stack(stack, limit=8 if members[0] is culprit else 2)
    others = [worker for members in list(groups.values())[_GROUPS:] for worker in members]
    if others:
        lines.append(f"  {_subject(others)} elsewhere.")
    return Report([*lines, *_stall_advice(culprit, method, limit)], culprit)


def _culprit(
    workers: Sequence[Worker], outstanding: Sequence[Outstanding], is_stopping: bool
) -> Tuple[Worker, str]:
    """The worker that holds the loop up, and a line about it."""
    busy = [worker for worker in workers if worker.state != State.IDLE]
    if not is_stopping:
        # Busy workers come first. One whose iterable has ended is idle, and never answers the
        # tasks that it has left.
        for suspects in ([each for each in busy if each.is_deadlocked], busy, workers):
            pairs = ((t, w) for t in outstanding for w in suspects if w.number == t.worker)
            for task, worker in pairs:
                text = f"  {worker.name} has not delivered {name_batch(task.batch, task.indices)}."
                is_loading = worker.state == State.LOADING
                return worker, f"{text} It is loading {worker.in_hand}." if is_loading else text
    worker = (busy or workers)[0]
    return worker, f"  {worker.name} has yet to {'exit' if is_stopping else 'begin the epoch'}."


def _activity(worker: Worker) -> str:
    if worker.state == State.IDLE and worker.system_state in ("S", "R", ""):
        return "idle"
    activity = (
        "using the CPU" if worker.uses_cpu else SYSTEM_STATES.get(worker.system_state, "busy")
    )
    return f"still starting, {activity}" if worker.state < State.INITIALIZING else activity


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


def _stall_advice(culprit: Worker, method: str, limit: str) -> List[str]:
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


def stopping_line(worker: Worker) -> str:
    """For a worker that has been asked to stop, and has not."""
    if worker.state == State.LOADING:
        return f"{worker.name}: loading {worker.in_hand}."
    where = "set-up" if worker.state <= State.INITIALIZING else "clean-up or its exit hooks"
    return f"{worker.name}: in its {where}."


def list_workers(workers: Sequence[Tuple[str, Stack]]) -> List[str]:
    groups: Dict[Stack, List[str]] = {}
    for text, stack in workers[:_LINES]:
        groups.setdefault(stack, []).append(f"  {text}")
    lines = [line for stack, texts in groups.items() for line in texts + render_stack(stack, 4)]
    return lines + [f"  And {len(workers) - _LINES} more."] * (len(workers) > _LINES)


# A worker that has died.


GOES_ON = "If you call next() again, a new worker goes on."
GOES_ON_OR_RETRIES = f"{GOES_ON} With TORCHFIX_RETRIES, one does so without this error."
SHARE_LOST = "The rest of that worker's share is lost, as a stream cannot be replayed."
TASKS_LOST = "That worker is not replaced, so the batches that it had yet to send are lost."
OTHERS_GO_ON = "If you call next() again, any other workers go on."


class Death(NamedTuple):
    pid: int
    exit_code: Optional[int]
    order: int = 0  # an `Order`, or the signal that it was told to die of
    has_started: bool = True  # whether `Process.start()` returned

    @property
    def signum(self) -> Optional[int]:
        if self.order > 0:
            return self.order
        return -self.exit_code if self.exit_code and self.exit_code < 0 else None

    @property
    def is_exception(self) -> bool:
        """Whether the exit code is that of a Windows exception, such as an access violation."""
        return (self.exit_code or 0) >= 0x80000000


class Evidence(NamedTuple):
    method: str = "fork"
    is_method_by_setting: bool = False
    dump: str = ""  # what faulthandler has written
    oom_kills: Tuple[Optional[int], Optional[int]] = (None, None)  # at the start, and now
    shared_memory: Optional[Tuple[int, int, int]] = None  # total, used and free bytes
    batches_need_mount: bool = True
    others: Sequence[Tuple[int, int]] = ()  # other workers' private bytes, and how many are copies

    @property
    def has_oom_kill(self) -> bool:
        before, now = self.oom_kills
        return before is not None and now is not None and now > before


def death_headline(death: Death) -> str:
    """Programs match both of torch's texts, so both are here whole."""
    also = f"DataLoader worker (pid(s) {death.pid}) exited unexpectedly"
    return f"DataLoader worker (pid {death.pid}) {manner_of_death(death)}. {also}"


def manner_of_death(death: Death) -> str:
    if death.signum:
        return f"is killed by signal: {system.describe(death.signum)}"
    if death.exit_code is not None:
        in_hex = f" (0x{death.exit_code:X})" if death.is_exception else ""
        return f"exited unexpectedly with exit code {death.exit_code}{in_hex}"
    if death.has_started:
        return "exited unexpectedly, and something else took its exit status"
    return "exited unexpectedly"


def retried(batch: Optional[int], tries: int, retries: int) -> str:
    return "" if batch is None else f"Batch {batch} is tried again ({tries} of {retries})."


def cost_of_death(batch: Optional[int], tries: int) -> str:
    if batch is None:
        return "No batch is lost."
    return f"Batch {batch} is lost{f', after {tries} tries' if tries > 1 else ''}."


def unpickling_error(number: int, method: str, traceback: str) -> str:
    return (
        f"under {method}, worker {number} gets a pickle of the dataset, collate_fn and "
        f"worker_init_fn. Unpickling that has raised this error:\n{traceback.rstrip()}"
    )


def explain_death(death: Death, worker: Worker, evidence: Evidence) -> List[str]:
    return [f"worker {worker.number} {doing(worker)}.", *_cause(death, worker, evidence)]


def doing(worker: Worker) -> str:
    if worker.state == State.LOADING:
        return f"was loading {worker.in_hand}"
    if worker.state == State.UNPICKLING:
        return "was unpickling the dataset"
    if worker.state < State.INITIALIZING:
        return "was starting"
    return "was in its set-up" if worker.state == State.INITIALIZING else "had no sample in hand"


def _cause(death: Death, worker: Worker, evidence: Evidence) -> List[str]:
    # On Windows faulthandler also writes of exceptions that native code goes on to handle.
    heading = "Windows fatal exception" if death.is_exception else "Fatal Python error"
    _, has_crashed, crash_dump = evidence.dump.rpartition(heading)
    stack = probes.parse_stack(crash_dump, has_crashed=True)
    crash = ["  Its Python stack:", *render_stack(stack)] if has_crashed else []
    signum, method = death.signum, evidence.method
    if death.order == Order.TERMINATE:
        return ["  Its Process was terminated."]
    if signum in signals.existing("SIGKILL"):
        return [_killer(evidence), *_private_memory(evidence)]
    if signum in signals.existing("SIGBUS"):
        return [_shared_memory(evidence.shared_memory, evidence.batches_need_mount), *crash]
    if crash:
        return ["  Likely cause: a crash in native code.", *crash]
    # An exception that nothing catches gives 1. Python 3.6's fork server gives 255 or nothing.
    has_raised = death.exit_code in (1, 255, None) and not signum
    if worker.state == State.UNPICKLING and has_raised:
        return ["  If it has printed an error, that is above."]
    if worker.state < State.UNPICKLING and method != "fork" and has_raised:
        setting = " (see TORCHFIX_START_METHOD)" if evidence.is_method_by_setting else ""
        is_new_default = method == "forkserver" and not setting and sys.version_info >= (3, 14)
        return [
            f"  Likely cause: under {method}{setting} a worker imports the main script. "
            'That needs an `if __name__ == "__main__":` block, and must start the loader inside '
            "it. See the worker's error above.",
            *["  For the default of Python 3.13, set TORCHFIX_START_METHOD=fork."] * is_new_default,
        ]
    return []


def _killer(evidence: Evidence) -> str:
    before, now = evidence.oom_kills
    if before is None or now is None:
        return "  The cgroup's out-of-memory count cannot be read here. `dmesg` may tell the cause."
    if evidence.has_oom_kill:
        return (
            f"  Likely cause: out of memory. The cgroup's out-of-memory count rose from {before} "
            f"to {now}. Batches in shared memory count against its limit, so a larger /dev/shm "
            "will not help. Use fewer workers, smaller batches or more memory."
        )
    return "  The cgroup's out-of-memory count did not rise, so another process likely killed it."


def _private_memory(evidence: Evidence) -> List[str]:
    if not evidence.has_oom_kill:
        return []
    if not evidence.others:
        return ["  No other worker is left to measure. `torchfix-dataloader profile` shows growth."]
    private, copied = (sum(each) / len(each) for each in zip(*evidence.others))
    text = f"  Each other worker has about {in_mib(private)} of private memory."
    if copied < max(private / 3, MANY_COPIES):
        return [text]
    return [
        f"{text} Of that, {in_mib(copied)} is a copy of the main process's, likely by "
        f"copy-on-read: reading a Python object copies its page. {COPY_ON_READ_CURE}"
    ]


def _shared_memory(usage: Optional[Tuple[int, int, int]], batches_need_mount: bool) -> str:
    if usage is None:
        return "  It is possible that dataloader's workers are out of shared memory."
    total, used, free = (size / 2**20 for size in usage)
    # The dead worker's own share is already free again, so a small mount counts as well.
    is_short = free < max(total / 10, 1024)
    short = "out of shared memory. Enlarge it (Docker: --shm-size)"
    mapped = "a mapped file was cut short or is unreachable"
    if batches_need_mount:
        cause = short if is_short else f"{mapped}, or one very large batch ran out of shared memory"
    elif is_short:
        cause = (
            f"{short}. Batches do not need it, so look for what else the worker puts there, as by "
            f"share_memory_(). Or {mapped}"
        )
    else:
        cause = mapped
    fill = f"{used / total:.0%} full now ({used:.0f} of {total:.0f} MiB)"
    return f"  /dev/shm is {fill}. Likely cause: {cause}."


# Memory.


# Every forked worker copies some 10 MiB of Python's and torch's own objects. Three times that is
# taken to be the dataset's.
MANY_COPIES = 32 << 20
COPY_ON_READ_CURE = (
    "Hold the dataset's large lists and dicts of Python objects in NumPy arrays or tensors."
)


def in_mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
