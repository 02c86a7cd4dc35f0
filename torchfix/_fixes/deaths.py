"""The text of a dead worker's error."""

import shutil
import signal
from contextlib import suppress
from typing import List, Optional

from .._base import board, processes, signals
from . import stacks, stall
from .child import Child
from .crew import Crew


def explain(crew: Crew, child: Child) -> str:
    code, order = child.exit_code, child.row[board.ORDER]
    signum = order if order > 0 else -code if code and code < 0 else None
    # Programs match both of torch's texts, so both are here whole.
    name, also = f"DataLoader worker (pid {child.pid})", f"DataLoader worker (pid(s) {child.pid})"
    if signum:
        first = f"{name} is killed by signal: {signals.describe(signum)}."
    elif code is None and child.popen is None:
        first = f"{name} exited unexpectedly."
    elif code is None:
        first = f"{name} exited unexpectedly, and something else took its exit status."
    else:
        first = f"{name} exited unexpectedly with exit code {code}."
    lines = [f"{first} {also} exited unexpectedly"]
    if "stall_report" in crew.fixes:
        with suppress(Exception):  # the error matters more than its explanation
            lines.append(f"{stall.prefix(crew)}worker {child.number} {_doing(crew, child)}.")
            lines += _cause(crew, child, signum)
    return "\n".join(lines)


def _doing(crew: Crew, child: Child) -> str:
    state = child.row[board.STATE]
    if state == board.LOADING:
        return f"was loading {stall.in_hand(crew, child)}"
    if state == board.UNPICKLING:
        return "was unpickling the dataset"
    if state < board.INITIALIZING:
        return "was starting"
    return "was in its set-up" if state == board.INITIALIZING else "had no sample in hand"


def _cause(crew: Crew, child: Child, signum: Optional[int]) -> List[str]:
    dump = crew.board.dump(child.number)
    stack = stacks.parse("".join(dump.rpartition("Fatal Python error")[1:]), crashed=True)
    crash = ["  Its Python stack:", *stacks.render(stack)] if "Fatal Python" in dump else []
    if child.row[board.ORDER] == board.UNWIND:
        return ["  Its Process was terminated."]
    if signum and signum == getattr(signal, "SIGKILL", None):
        return [_memory(crew)]
    if signum and signum == getattr(signal, "SIGBUS", None):
        return [_shared_memory(), *crash]
    if crash:
        return ["  Likely cause: a crash in native code.", *crash]
    # An exception that nothing catches gives 1. Python 3.6's fork server gives 255 or nothing.
    raised = child.exit_code in (1, 255, None)
    if child.row[board.STATE] < board.GUARDED and crew.method != "fork" and raised and not signum:
        setting = " (see TORCHFIX_START_METHOD)" if crew.settings.start_method else ""
        return [
            f"  Likely cause: under {crew.method}{setting} a worker imports the main script. "
            'That must define the dataset\'s class outside `if __name__ == "__main__":`, and start '
            "the loader inside it. See the worker's error above."
        ]
    return []


def _memory(crew: Crew) -> str:
    before, now = crew.oom_kills, processes.oom_kills()
    if before is None or now is None:
        return "  The cgroup's out-of-memory count cannot be read here. `dmesg` may tell the cause."
    if now > before:
        return (
            f"  Likely cause: out of memory. The cgroup's out-of-memory count rose from {before} "
            f"to {now}. Use fewer workers, smaller batches or more memory."
        )
    return "  The cgroup's out-of-memory count did not rise, so another process likely killed it."


def _shared_memory() -> str:
    try:
        total, used, free = (size / 2**20 for size in shutil.disk_usage("/dev/shm"))
    except OSError:
        return "  It is possible that dataloader's workers are out of shared memory."
    # The dead worker's own share is already free again, so a small mount counts as well.
    if free < max(total / 10, 1024):
        verdict = "Likely cause: out of shared memory. Enlarge it (Docker: --shm-size)"
    else:
        verdict = (
            "Likely cause: a mapped file was cut short or is unreachable, "
            "or one very large batch ran out of shared memory"
        )
    return f"  /dev/shm is {used / total:.0%} full now ({used:.0f} of {total:.0f} MiB). {verdict}."
