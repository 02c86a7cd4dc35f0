"""All the crews of this process: waiting for released ones, releasing at exit, and forks."""

import atexit
import os
import sys
import threading
from multiprocessing import process, util
from typing import Any, Iterable, List, Optional

from .._base import processes, shield
from .crew import SLICE, Crew
from .keeper import Keeper

crews: List[Crew] = []
_exit_hook: Any = None


class _Local(threading.local):
    context: Any = None  # of the iterator that this thread is building
    launch: Any = None  # set while this thread is inside multiprocessing on our behalf


local = _Local()


def add(crew: Crew) -> None:
    global _exit_hook
    crew.keeper = Keeper(crew, crews.remove)
    crews.append(crew)
    if _exit_hook is None or not _exit_hook.still_active():
        # Unlike atexit, this also runs when a `multiprocessing.Process` ends. Its priority puts it
        # before the finalizers that close queues and unlink the semaphores that workers need.
        _exit_hook = util.Finalize(None, _at_exit, exitpriority=100)


def wait_for_released(owner: object) -> None:
    """Wait until released workers have gone, so that memory never doubles."""
    _wait_for([crew for crew in crews if crew.released_at is not None], owner)


def release_all() -> None:
    forget_inherited()
    shield.run(None, _release_all)


def _release_all() -> None:
    for crew in list(crews):
        crew.release(
            "torchfix.release() has ended this DataLoader iterator's workers. "
            "Call iter() on the loader for new ones.",
            hurry=True,
        )
    wait_for_released(None)


def _wait_for(leaving: Iterable[Crew], owner: object) -> None:
    try:
        for crew in leaving:
            # Not `join` at the safe point: an exception inside it can mark a live thread as ended.
            while not crew.building and not crew.keeper.join(SLICE / 10):
                shield.wait(owner, int)
    except KeyboardInterrupt:
        for crew in leaving:
            crew.release(hurry=True)
        raise


def is_interrupt(error: Optional[BaseException]) -> bool:
    """Whether this is a KeyboardInterrupt, or was raised while one was being handled."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def _at_exit() -> None:
    try:
        shield.run(None, _release_for_exit)
    except BaseException as error:
        # The exit is under way, so all that a Ctrl-C can still mean is "do not wait".
        leaving = list(crews)
        processes.kill_trees([c.pid for w in leaving for c in w.children if c.pid and not c.gone])
        for crew in leaving:
            crew.release(hurry=True)
            crew.keeper.join(1)
        if not isinstance(error, KeyboardInterrupt):
            raise


def _release_for_exit() -> None:
    hurry = is_interrupt(getattr(sys, "last_value", None)) or is_interrupt(sys.exc_info()[1])
    for crew in list(crews):
        crew.exiting = True
        error = "This DataLoader iterator's workers have ended, as the process is exiting."
        crew.release(error, hurry=hurry or "shutdown" not in crew.fixes)
    wait_for_released(None)


def forget_inherited(_: object = None) -> None:
    """In a forked child: drop all claim to the parent's workers."""
    global _exit_hook
    if _exit_hook is None or _exit_hook._pid == os.getpid():
        return
    _exit_hook = local.context = local.launch = None
    shield.forget()
    for crew in crews:
        crew.released_at = 0.0  # so that no wait in here can take the parent's batches
        for child in crew.children:
            child.lifeline.close()  # or the worker would outlive the parent as long as we do
            child.channel.close()
            # Or multiprocessing's exit hook would try to terminate and join it.
            process._children.discard(child.process)  # type: ignore[attr-defined]
    crews.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_inherited)
else:  # Python 3.6 tells us only of multiprocessing's own forks
    util.register_after_fork(local, forget_inherited)
    atexit.register(forget_inherited)
