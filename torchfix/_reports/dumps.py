"""Get the stack of another process's main thread, without disturbing that process.

A thread of ours in it is asked first. That answers with the GIL in hand, so no frame can change
under it. If it is silent, native code holds the GIL, and only faulthandler's signal handler can
run. That may read another thread's frames only because they now stand still. A signal also ends a
`sleep` or a `poll` early, which native code may not expect, so it goes to no thread in such a call.
"""

import time
from typing import Callable, Dict, List, NamedTuple, Sequence, Set

from .._base import clock, processes, signals
from .._channel.status import DUMP_BYTES
from . import stacks
from .facts import Stack

# The kernel goes back into these waits after a signal, or else their callers must expect a wake-up.
_RESTARTED = ("futex", "pipe_read", "pipe_wait", "do_wait")


class Subject(NamedTuple):
    pid: int
    helper: int  # the kernel's id of our thread in it, or 0 if that has not told it
    ask: Callable[[], bool]  # False if there is no such thread to ask
    answers: Callable[[], int]  # how many it has given
    read: Callable[[], str]  # the last answer, and what faulthandler has added since
    may_signal: bool = True


def take(subjects: Sequence[Subject], patience: float) -> Dict[int, Stack]:
    """The stacks that could be had, by pid. Each of three attempts waits `patience` at most."""
    counts = {each.pid: each.answers() for each in subjects}
    asked, deadline = [each for each in subjects if each.ask()], clock.now() + patience
    while any(each.answers() == counts[each.pid] for each in asked) and clock.now() < deadline:
        time.sleep(0.005)
    texts = {each.pid: each.read() for each in subjects if each.answers() != counts[each.pid]}
    silent = [each for each in subjects if each.pid not in texts and each.may_signal]
    texts.update(_by_signal(silent, patience, by_helper={each.pid for each in asked}))
    crowded = [each for each in silent if stacks.is_truncated(texts.get(each.pid, ""))]
    texts.update(_by_signal(crowded, patience, by_helper=set()))
    return {pid: stacks.parse(text) for pid, text in texts.items()}


def _by_signal(subjects: List[Subject], patience: float, by_helper: Set[int]) -> Dict[int, str]:
    """`by_helper` has those whose silence has shown that the GIL is held."""
    old = {each.pid: each.read() for each in subjects}
    # Only an answer frees the room. A process that has filled it has been stuck ever since.
    full = {pid: text for pid, text in old.items() if len(text) > DUMP_BYTES // 2}
    sent = [s for s in subjects if s.pid not in full and _signal(s, s.pid in by_helper)]
    new: Dict[int, str] = {}
    deadline = clock.now() + patience
    while sent:
        before, new = new, {each.pid: each.read()[len(old[each.pid]) :] for each in sent}
        if clock.now() > deadline or (new == before and all(new.values())):
            break
        time.sleep(0.02)
    return {**full, **new}


def _signal(subject: Subject, may_use_helper: bool) -> bool:
    pid, state = subject.pid, processes.state(subject.pid)
    helper = state in ("S", "D") and may_use_helper and (subject.helper or find_helper(pid))
    if helper:
        return _send(pid, helper, signals.DUMP)
    wait = processes.read(f"{processes.PROC}/{pid}/wchan")
    is_harmless = state == "R" or (state == "S" and any(name in wait for name in _RESTARTED))
    return is_harmless and _send(pid, pid, signals.DUMP_OWN)


def find_helper(pid: int) -> int:
    """A forked worker's first sample can take the GIL for good before its helper has told its id.

    No other thread blocks the one of our signals and not the other.
    """
    for thread in processes.threads(pid) if signals.DUMP else ():
        mask = processes.details(thread).get("SigBlk", "0")
        if processes.in_mask(mask, signals.DUMP_OWN) and not processes.in_mask(mask, signals.DUMP):
            return thread
    return 0


def _send(pid: int, thread: int, signum: int) -> bool:
    """Linux gives a signal to the thread whose id it is sent to, unless that one blocks it."""
    details = processes.details(thread)
    if not signum or details.get("Tgid") != str(pid):
        return False
    # gVisor does not show these masks. A worker has the handler in any case.
    is_caught = processes.in_mask(details.get("SigCgt", "-1"), signum)
    if not is_caught or processes.in_mask(details.get("SigBlk", "0"), signum):
        return False  # The default action would end the process.
    processes.send(thread, signum)
    return True
