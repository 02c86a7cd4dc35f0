"""Get the stack of another process's main thread, without disturbing that process.

A thread of ours in it, the helper, is asked first. That answers with the GIL in hand, so no frame
can change under it. If it is silent because native code holds the GIL, only faulthandler's signal
handler can run, and the helper is sent that signal.

That handler reads frames with no lock. On Python 3.11 it crashes the process if a thread pushes or
pops one meanwhile. So the signal goes to no thread of the program's, and it goes only once the
kernel's counters show that none of them runs bytecode. No stack is better than a crash.
"""

import time
from typing import Callable, Dict, NamedTuple, Sequence, Tuple

from .._base import clock, processes, signals
from .._channel.status import DUMP_BYTES
from . import stacks
from .facts import Stack

# A thread that wants the GIL asks for it every 5 ms, and the kernel counts CPU time in 10 ms.
_WATCH = 0.06
_Activity = Dict[int, Tuple[int, int]]  # by thread, how often it has slept, and its CPU time


class Subject(NamedTuple):
    pid: int
    helper: int  # the kernel's id of our thread in it, or 0 if that has not told it
    ask: Callable[[], bool]  # False if there is no such thread to ask
    answers: Callable[[], int]  # how many it has given
    read: Callable[[], str]  # the last answer, and what faulthandler has added since
    may_signal: bool = True


def take(subjects: Sequence[Subject], patience: float) -> Dict[int, Stack]:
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
    return {pid: stacks.parse(text) for pid, text in {**texts, **new}.items()}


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
