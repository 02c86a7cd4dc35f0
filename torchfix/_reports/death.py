"""The text of a dead worker's error."""

import sys
from typing import List, NamedTuple, Optional, Sequence, Tuple

from .._base import signals, system
from .._channel import status
from . import memory, stacks
from .facts import Worker

GOES_ON = "If you call next() again, a new worker goes on."
GOES_ON_OR_RETRIES = f"{GOES_ON} With TORCHFIX_RETRIES, one does so without this error."
SHARE_LOST = "The rest of that worker's share is lost, as a stream cannot be replayed."
TASKS_LOST = "That worker is not replaced, so the batches that it owes are lost."
OTHERS_GO_ON = "If you call next() again, any other workers go on."


class Death(NamedTuple):
    pid: int
    exit_code: Optional[int]
    order: int = 0  # the supervisor's, as in `status`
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


def headline(death: Death) -> str:
    """Programs match both of torch's texts, so both are here whole."""
    also = f"DataLoader worker (pid(s) {death.pid}) exited unexpectedly"
    return f"DataLoader worker (pid {death.pid}) {how(death)}. {also}"


def how(death: Death) -> str:
    if death.signum:
        return f"is killed by signal: {system.describe(death.signum)}"
    if death.exit_code is not None:
        in_hex = f" (0x{death.exit_code:X})" if death.is_exception else ""
        return f"exited unexpectedly with exit code {death.exit_code}{in_hex}"
    if death.has_started:
        return "exited unexpectedly, and something else took its exit status"
    return "exited unexpectedly"


def retried(batch: int, tries: int, retries: int) -> str:
    return f"Batch {batch} is tried again ({tries} of {retries})."


def cost(batch: Optional[int], tries: int) -> str:
    if batch is None:
        return "No batch is lost."
    return f"Batch {batch} is lost{f', after {tries} tries' if tries > 1 else ''}."


def unpickling(number: int, method: str, traceback: str) -> str:
    return (
        f"under {method}, worker {number} gets a pickle of the dataset, collate_fn and "
        f"worker_init_fn. Unpickling that has raised this error:\n{traceback.rstrip()}"
    )


def explain(death: Death, worker: Worker, evidence: Evidence) -> List[str]:
    return [f"worker {worker.number} {doing(worker)}.", *_cause(death, worker, evidence)]


def doing(worker: Worker) -> str:
    if worker.state == status.LOADING:
        return f"was loading {worker.in_hand}"
    if worker.state == status.UNPICKLING:
        return "was unpickling the dataset"
    if worker.state < status.INITIALIZING:
        return "was starting"
    return "was in its set-up" if worker.state == status.INITIALIZING else "had no sample in hand"


def _cause(death: Death, worker: Worker, evidence: Evidence) -> List[str]:
    # On Windows faulthandler also writes of exceptions that native code goes on to handle.
    heading = "Windows fatal exception" if death.is_exception else "Fatal Python error"
    _, has_crashed, last_words = evidence.dump.rpartition(heading)
    stack = stacks.parse(last_words, has_crashed=True)
    crash = ["  Its Python stack:", *stacks.render(stack)] if has_crashed else []
    signum, method = death.signum, evidence.method
    if death.order == status.TERMINATE:
        return ["  Its Process was terminated."]
    if signum in signals.existing("SIGKILL"):
        return [_killer(evidence), *_private_memory(evidence)]
    if signum in signals.existing("SIGBUS"):
        return [_shared_memory(evidence.shared_memory, evidence.batches_need_mount), *crash]
    if crash:
        return ["  Likely cause: a crash in native code.", *crash]
    # An exception that nothing catches gives 1. Python 3.6's fork server gives 255 or nothing.
    has_raised = death.exit_code in (1, 255, None) and not signum
    if worker.state == status.UNPICKLING and has_raised:
        return ["  If it has printed an error, that is above."]
    if worker.state < status.UNPICKLING and method != "fork" and has_raised:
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
    text = f"  Each other worker has about {memory.in_mib(private)} of private memory."
    if copied < max(private / 3, memory.MANY_COPIES):
        return [text]
    return [
        f"{text} Of that, {memory.in_mib(copied)} is a copy of the main process's, likely by "
        f"copy-on-read: reading a Python object copies its page. {memory.CURE}"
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
