"""Look into another process without disturbing it: its stack, its locks and its memory.

Runs on the supervisor or the caller, and in the commands `inspect` and `profile`. It needs /proc,
but no ptrace, which containers rarely allow.
"""

import mmap
import os
import re
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from .._base import clock, frames, processes, signals, stacks
from .._channel.status import DUMP_BYTES
from .facts import Stack

# The stack of its main thread.
#
# A thread of ours in it, the helper, is asked first. That answers with the GIL in hand, so no frame
# can change under it. If it is silent because native code holds the GIL, only faulthandler's signal
# handler can run, and the helper is sent that signal.
#
# That handler reads frames with no lock. On Python 3.11 it crashes the process if a thread pushes
# or pops one meanwhile. So the signal goes to no thread of the program's, and it goes only once the
# kernel's counters show that none of them runs bytecode. No stack is better than a crash.


# The seconds for which we watch a silent process. A thread that wants the GIL asks for it every 5
# ms, so the helper should wake 12 times, and a third of that is enough. The kernel counts CPU time
# in 10 ms, so any thread that computes shows too.
_WATCH = 0.06
_Activity = Dict[int, Tuple[int, int]]  # by thread, how often it has slept, and its CPU time


class Subject(NamedTuple):
    pid: int
    helper: int  # the kernel's id of our thread in it, or 0 if that has not told it
    ask: Callable[[], bool]  # False if there is no such thread to ask
    answers: Callable[[], int]  # how many it has given
    read: Callable[[], str]  # the last answer, and what faulthandler has added since
    may_signal: bool = True


def take_stacks(subjects: Sequence[Subject], patience: float) -> Dict[int, Stack]:
    """The stacks that could be had, by pid. Each of two attempts waits `patience` at most."""
    counts = {each.pid: each.answers() for each in subjects}
    asked, deadline = [each for each in subjects if each.ask()], clock.now() + patience

    def is_silent(subject: Subject) -> bool:
        return subject.answers() == counts[subject.pid]

    while any(map(is_silent, asked)) and clock.now() < deadline:
        time.sleep(0.005)
    before = {each.pid: _activity(each.pid) for each in asked if is_silent(each)}
    time.sleep(_WATCH if before else 0)
    silent, sent = list(filter(is_silent, asked)), []
    texts = {each.pid: each.read() for each in asked}
    for each in silent:
        # Only an answer frees the room. A process that has filled it has been stuck ever since.
        if len(texts[each.pid]) <= DUMP_BYTES // 2:
            start = len(texts.pop(each.pid))
            if each.may_signal and _signal(each, before[each.pid]):
                sent.append((each, start))
    new: Dict[int, str] = {}
    deadline = clock.now() + patience
    while sent:
        old, new = new, {each.pid: each.read()[start:] for each, start in sent}
        if clock.now() > deadline or (new == old and all(new.values())):
            break
        time.sleep(0.02)
    return {pid: parse_stack(text) for pid, text in {**texts, **new}.items()}


def _activity(pid: int) -> _Activity:
    def sleeps(thread: int) -> int:
        return int(processes.details(thread).get("voluntary_ctxt_switches", 0))

    return {each: (sleeps(each), processes.cpu_ticks(pid, each)) for each in processes.threads(pid)}


def stands_still(before: _Activity, after: _Activity, helper: int) -> bool:
    """Whether one thread has kept the GIL in native code all the time between these two looks.

    The helper has then woken again and again to ask for it. It does so too while busy threads pass
    the GIL among themselves, but each of those both computes and sleeps.
    """
    changes = {
        t: (n - before[t][0], cpu - before[t][1]) for t, (n, cpu) in after.items() if t in before
    }
    is_asking = changes.pop(helper, (0, 0))[0] >= 4
    return is_asking and before.keys() == after.keys() and not any(map(all, changes.values()))


def _signal(subject: Subject, before: _Activity) -> bool:
    """Linux gives a signal to the thread whose id it is sent to, unless that one blocks it."""
    helper = subject.helper or find_helper(subject.pid)
    details = processes.details(helper)
    is_caught = signals.DUMP and processes.in_mask(details.get("SigCgt", "0"), signals.DUMP)
    # A supervisor is also silent while it writes a report, in which it naps and runs by turns.
    is_napping = processes.waits_in(helper).startswith(("hrtimer", "do_select", "poll"))
    if not is_caught or is_napping or not stands_still(before, _activity(subject.pid), helper):
        return False
    processes.send(helper, signals.DUMP)
    return True


def find_helper(pid: int) -> int:
    """A forked worker's first sample can take the GIL for good before its helper has told its id.

    No other thread blocks the one of our signals and not the other.
    """
    for thread in processes.threads(pid) if signals.DUMP else ():
        mask = processes.details(thread).get("SigBlk", "0")
        if processes.in_mask(mask, signals.FORK_ALARM) > processes.in_mask(mask, signals.DUMP):
            return thread
    return 0


def parse_stack(dump: str, has_crashed: bool = False) -> Stack:
    """The stack of the thread that loads samples, or of the one that crashed."""
    threads = stacks.by_thread(dump)
    # The loading thread is the oldest, which faulthandler prints last.
    chosen = [text for text in threads if has_crashed and text.startswith("Current")]
    chosen = chosen or ([] if is_truncated(dump) else threads)
    stack: List[stacks.Entry] = []
    for file, line, function in stacks.parse("".join(chosen[-1:])):
        if not frames.is_ours(file):
            stack.append((file, line, function))
        elif function == "_run_loop":
            break  # The frames below our worker's entry are those that a fork has inherited.
    return tuple(reversed(stack))


def is_truncated(dump: str) -> bool:
    """faulthandler prints the newest 100 threads, and then a line of dots."""
    return "\n..." in "".join(stacks.by_thread(dump)[-1:])


# Whether it waits for a lock that nothing can release.
#
# Python's locks and native ones all wait in the futex call. So does a worker that is only slow,
# while a thread of its own does the work, or while another process holds a lock that the two share.


# The number of that system call on each machine.
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}


def is_deadlocked(pid: int, helper: int) -> bool:
    """Whether each thread, but for our helper, waits with no time-out for one of the others."""
    threads = _threads(pid, helper)
    return bool(threads) and all(_waits_for_ever(pid, thread) for thread in threads)


def is_surely_deadlocked(pid: int, helper: int) -> bool:
    """The same, as a reason to report a worker long before the threshold.

    We look at one thread after another, and two that hand work back and forth can each be seen
    waiting. So none may have run meanwhile. We must also be able to see whether a wait has a limit.
    """

    def switches() -> Dict[int, Optional[str]]:
        return {
            t: processes.details(t).get("voluntary_ctxt_switches") for t in _threads(pid, helper)
        }

    before = switches()
    can_see = (
        bool(processes.read(f"{processes.PROC}/{pid}/syscall")) and os.uname().machine in _FUTEX
    )
    return can_see and is_deadlocked(pid, helper) and switches() == before


def _threads(pid: int, helper: int) -> List[int]:
    helper = helper or find_helper(pid)
    return [thread for thread in processes.threads(pid) if thread != helper]


def _waits_for_ever(pid: int, thread: int) -> bool:
    folder = f"{processes.PROC}/{pid}/task/{thread}"
    call = processes.read(f"{folder}/syscall").split()  # its number, and then its arguments
    futex = _FUTEX.get(os.uname().machine)
    if not call or not futex:  # Reading that needs the right to trace, and this tells less.
        return "futex" in processes.waits_in(thread)
    if call[0] != futex:
        return False
    address, operation, _, timeout = (int(word, 16) for word in call[1:5])
    is_private = operation & 128  # FUTEX_PRIVATE_FLAG
    return not timeout and bool(is_private or not _is_shared(pid, address))


def _is_shared(pid: int, address: int) -> bool:
    for line in processes.read(f"{processes.PROC}/{pid}/maps").splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(word, 16) for word in span.split("-"))
        if start <= address < end:
            return permissions.endswith("s")
    return False


# How much memory it has to itself, and how much of that is copy-on-read.
#
# A forked worker shares the main process's pages until it writes to one, and the kernel then copies
# that page. Python writes to each object that it reads, to count the reference. So a worker that
# only reads a dataset's list of paths ends up with a copy of it. Its resident size stays the same
# all the while, as that has counted the shared pages from the start.


class Memory(NamedTuple):
    """In bytes. Files and batches in shared memory are not counted."""

    private: int
    anonymous: int  # private, or still shared with a relative
    faults: int  # the number of page faults so far

    def copied_since(self, before: "Memory") -> int:
        """New memory raises both sizes, and a copy only the first. A page also turns private when
        the main process writes to it, but that is no fault of this process's."""
        turned_private = (self.private - before.private) - (self.anonymous - before.anonymous)
        return max(0, min(turned_private, (self.faults - before.faults) * mmap.PAGESIZE))

    def copied_since_fork(self, inherited: int) -> int:
        return self.copied_since(Memory(private=0, anonymous=inherited, faults=0))


def memory_of(pid: int) -> Optional[Memory]:
    """The kernel takes about 10 ms for each GB."""
    # `smaps_rollup` is hardly quicker, and its sums cannot tell a batch or a file from the heap.
    text, facts = processes.read(f"{processes.PROC}/{pid}/smaps"), processes.stat(pid)
    dirty, anonymous = (
        [int(size) << 10 for size in re.findall(rf"\n{name}: +(\d+)", text)]
        for name in ("Private_Dirty", "Anonymous")
    )
    # gVisor calls every page private. Linux always shows some as shared, if only those of libc.
    counts_sharing = re.search(r"\nShared_(Clean|Dirty): +[1-9]", text)
    # A process that exits meanwhile leaves the text cut short.
    if not counts_sharing or not facts or not processes.anonymous_bytes(pid):
        return None
    return Memory(sum(map(min, dirty, anonymous)), sum(anonymous), int(facts[7]))
