"""Get the stack of another process's main thread, without disturbing that process.

A thread of ours in it is asked first. That answers with the GIL in hand, so no frame can change
under it. If it is silent, native code holds the GIL, and only faulthandler's signal handler can
run. That may read another thread's frames only because they now stand still. A signal also ends a
`sleep` or a `poll` early, which native code may not expect, so it goes to no thread in such a call.
"""

import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from .._base import clock, processes, signals
from .._channel.status import DUMP_BYTES
from . import stacks
from .facts import Stack

# The kernel goes back into these waits after a signal, or else their callers must expect a wake-up.
_RESTARTED = ("futex", "pipe_read", "pipe_wait", "do_wait")
_STEADY = 0.1  # A main thread takes a signal only if it has begun no wait for this long.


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
    waits, start = {each.pid: _waits(each.pid) for each in subjects}, clock.now()
    asked = {each.pid for each in subjects if each.ask()}
    while any(
        each.answers() == counts[each.pid]
        and clock.now() - start < (patience if each.pid in asked else _STEADY)
        for each in subjects
    ):
        time.sleep(0.005)
    texts = {each.pid: each.read() for each in subjects if each.answers() != counts[each.pid]}
    silent = [each for each in subjects if each.pid not in texts and each.may_signal]

    def send(subject: Subject) -> bool:
        # Only a helper's silence shows that the GIL is held, and it cannot get past 100 threads.
        may_use_helper = subject.pid in asked and subject.pid not in texts
        return _signal(subject, may_use_helper, _waits(subject.pid) == waits[subject.pid])

    texts.update(_by_signal(silent, send, patience))
    crowded = [each for each in silent if stacks.is_truncated(texts.get(each.pid, ""))]
    texts.update(_by_signal(crowded, send, patience))
    return {pid: stacks.parse(text) for pid, text in texts.items()}


def _by_signal(
    subjects: List[Subject], send: Callable[[Subject], bool], patience: float
) -> Dict[int, str]:
    old = {each.pid: each.read() for each in subjects}
    # Only an answer frees the room. A process that has filled it has been stuck ever since.
    full = {pid: text for pid, text in old.items() if len(text) > DUMP_BYTES // 2}
    sent = [each for each in subjects if each.pid not in full and send(each)]
    new: Dict[int, str] = {}
    deadline = clock.now() + patience
    while sent:
        before, new = new, {each.pid: each.read()[len(old[each.pid]) :] for each in sent}
        if clock.now() > deadline or (new == before and all(new.values())):
            break
        time.sleep(0.02)
    return {**full, **new}


def _signal(subject: Subject, may_use_helper: bool, is_steady: bool) -> bool:
    pid, state = subject.pid, processes.state(subject.pid)
    if state == "R" and is_steady:
        return _send(pid, pid, signals.DUMP_OWN)
    helper = state in ("R", "S", "D") and may_use_helper and (subject.helper or find_helper(pid))
    if helper:
        return _send(pid, helper, signals.DUMP)
    wait = processes.waits_in(pid)
    is_harmless = state == "S" and is_steady and any(name in wait for name in _RESTARTED)
    return is_harmless and _send(pid, pid, signals.DUMP_OWN)


def _waits(pid: int) -> Optional[str]:
    """How often the main thread has gone to sleep. If that moves, it may soon sleep again."""
    return processes.details(pid).get("voluntary_ctxt_switches")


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
